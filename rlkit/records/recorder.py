"""The loop's one outlet: it turns steps and evaluations into files and lines on the terminal."""

import time
from datetime import timedelta

from rlkit.core.context import Limits
from rlkit.core.trace import Exam, Trace
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import Metrics, StepReport, evaluation_metrics, step_metrics
from rlkit.records.result import Result
from rlkit.records.terminal import Terminal

SAMPLE_CHARACTERS = 400


class Recorder:
    def __init__(self, folder: RunFolder, terminal: Terminal, limits: Limits) -> None:
        self.folder, self.terminal, self.limits = folder, terminal, limits
        self.result = Result(folder.path)
        self._line: Metrics = {}
        self._evaluations: list[tuple[Metrics, Trace]] = []
        self._began = time.monotonic()

    def step(self, step: int, report: StepReport) -> None:
        self._line |= (metrics := step_metrics(report))
        self.folder.write_rollouts(step, report.sampled, report.credits)
        self.terminal.step(step, self.limits.steps, metrics)
        if len(report.kept) < self.limits.prompts_per_step:
            causes = ", ".join(f"{cause}: {count}" for cause, count in report.dropped.items())
            batch = (
                f"trained on {len(report.kept)} of {self.limits.prompts_per_step} groups"
                if report.kept
                else "nothing to train on"
            )
            self.terminal.say(f"  {batch} after {report.refills} refills (dropped by {causes})", "dim")
        if metrics["updates_skipped"]:
            self.terminal.warn(f"{metrics['updates_skipped']} updates had a non-finite gradient and changed no weight.")

    def evaluation(self, step: int, exams: list[Exam]) -> None:
        self._line |= (metrics := evaluation_metrics(exams))
        self.folder.write_exams(step, exams)
        self._evaluations = [*self._evaluations[:1], (metrics, exams[0].groups[0][0])]
        for exam in exams:
            name, own = (f" on {exam.name}", evaluation_metrics([exam])) if len(exams) > 1 else ("", metrics)
            self.terminal.say(f"eval at step {step}{name}: {_figures(own, len(exam.groups[0]))}", "bold")

    def end_step(self, step: int) -> None:
        """Write the step's one line of metrics, its evaluation included."""
        if self._line:
            self.folder.write_metrics(step, self._line)
            self.result.metrics.append({"step": step, **self._line})
        self._line = {}

    @property
    def steps_done(self) -> int:
        return int(self.result.metrics[-1]["step"]) if self.result.metrics else 0

    def summary(self) -> None:
        rows = []
        if self._evaluations:
            names = ["before", "after"] if len(self._evaluations) == 2 else [""]
            scores = (f"{_accuracy(m)} {name}".strip() for name, (m, _) in zip(names, self._evaluations, strict=True))
            task = self._evaluations[0][1].task
            rows += [("accuracy", ", ".join(scores)), ("question", _excerpt(task.messages[-1]["content"]))]
            rows += [("answer", _excerpt(task.answer))]
            for name, (_, trace) in zip(names, self._evaluations, strict=True):
                rows.append((name or "response", _excerpt(trace.response) + " [cut off]" * (trace.stop == "length")))
        rows.append(("run", str(self.folder.path)))
        if (self.folder.path / "model").exists():
            rows.append(("model", str(self.folder.path / "model")))
        self.terminal.say(
            f"\n{self.steps_done} steps in {timedelta(seconds=round(time.monotonic() - self._began))}", "bold"
        )
        self.terminal.table(rows)


def _figures(metrics: Metrics, samples: int) -> str:
    figures = [f"accuracy {_accuracy(metrics)}"]
    if "eval/accuracy" in metrics:
        low, high = metrics["eval/accuracy_low"], metrics["eval/accuracy_high"]
        figures[0] += f" (95% interval {low:.1%} to {high:.1%}) on {metrics['eval/prompts']} prompts"
    sampled = [f"pass@{samples}", f"majority@{samples}"]
    figures += [f"{name} {metrics[f'eval/{name}']:.1%}" for name in sampled if f"eval/{name}" in metrics]
    return ", ".join([*figures, f"{metrics['eval/response/truncated_fraction']:.0%} cut off at the length limit"])


def _accuracy(metrics: Metrics) -> str:
    if "eval/accuracy" not in metrics:
        return "unknown (no answer was scored)"
    left_out = metrics["eval/unscored_traces"]
    return f"{metrics['eval/accuracy']:.1%}" + (f" ({left_out} unscored answers left out)" if left_out else "")


def _excerpt(text: str) -> str:
    half = SAMPLE_CHARACTERS // 2
    return text if len(text) <= SAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
