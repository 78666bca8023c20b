"""The loop's one outlet: it turns steps and evaluations into files and lines on the terminal."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rlkit.core.context import Limits
from rlkit.core.ratings import Ratings
from rlkit.core.trace import Exam, Group
from rlkit.records.diagnosis import Diagnosis
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import (
    Metrics,
    StepReport,
    as_rated,
    evaluation_metrics,
    has_evaluation,
    ratings_in,
    step_metrics,
)
from rlkit.records.terminal import Terminal
from rlkit.records.tracking import Tracker

SAMPLE_CHARACTERS = 400


class Recorder:
    def __init__(self, folder: RunFolder, terminal: Terminal, limits: Limits, project: str | None = None) -> None:
        """`project` is one of Weights & Biases."""
        self.folder, self.terminal, self.limits, self.project = folder, terminal, limits, project
        self.lines = folder.read_metrics()
        self.comparable_from = 0  # the evaluations of earlier steps had other questions or settings
        self.ratings = Ratings()
        self._line: Metrics = {}
        self._first = self._last_step()  # the earliest step that this launch has gone on from
        self._began = time.monotonic()

    @contextmanager
    def recording(self, step: int, config_yaml: str, record: dict[str, Any]) -> Iterator[None]:
        """Go on from this step, whose own line is written again unless it is there with its evaluation."""
        with (
            self.folder.opened(step, config_yaml, record),
            closing(Tracker(self.project, self.folder.path, config_yaml, self.terminal.warn)) as self._tracker,
        ):
            self.lines, self._line = self.folder.read_metrics(), {}
            self._first, self._diagnosis = min(self._first, step), Diagnosis.of(self.lines)
            comparable = [line for line in self.lines if line["step"] >= self.comparable_from]
            self.ratings.names = {name for line in comparable for name in ratings_in(line) | ratings_in(line, "eval/")}
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"line": self._line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._line = state["line"]

    def step(self, step: int, report: StepReport) -> None:
        self._note_ratings(report.sampled)
        self._line |= (metrics := step_metrics(report, self.ratings))
        self.folder.write_rollouts(step, report.sampled + [g for g in report.kept if g[0].age], report.credits)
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
        self._note_ratings([group for exam in exams for group in exam.groups])
        self._line |= (metrics := evaluation_metrics(exams, self.ratings))
        self.folder.write_exams(step, exams)
        for exam in exams:
            name, own = (
                (f" on {exam.name}", evaluation_metrics([exam], self.ratings)) if len(exams) > 1 else ("", metrics)
            )
            self.terminal.say(f"eval at step {step}{name}: {_figures(own, len(exam.groups[0]))}", "bold")

    def end_step(self, step: int) -> None:
        """Write the step's one line of metrics, its evaluation included."""
        line, self._line = self._line, {}
        if line and not self.has_line(step):
            self.folder.write_metrics(step, line)
            self.lines.append({"step": step, **line})
            self._tracker.log(self.lines[-1])
            for finding in self._diagnosis.observe(self.lines[-1]):
                self.terminal.warn(str(finding))

    def has_line(self, step: int) -> bool:
        return bool(self.lines) and self.lines[-1]["step"] == step

    @property
    def evaluations(self) -> list[Metrics]:
        return [line for line in self.lines if has_evaluation(line) and line["step"] >= self.comparable_from]

    def summary(self, places: dict[str, Path | None]) -> None:
        steps, taken = self._last_step(), round(time.monotonic() - self._began)
        earlier = f", after {self._first} in earlier launches" if self._first else ""
        self.terminal.say(f"\n{steps - self._first} steps in {timedelta(seconds=taken)}{earlier}", "bold")
        rows = [(label, str(path)) for label, path in places.items() if path and path.exists()]
        found = [(f"at step {each.step}", str(each)) for each in Diagnosis.of(self.lines).findings.values()]
        self.terminal.table([*self._before_and_after(), *found, *rows])

    def _note_ratings(self, groups: list[Group]) -> None:
        known = set(self.ratings.names)
        self.ratings.observe(trace for group in groups for trace in group)
        for name in sorted(self.ratings.names - known):
            self._line = as_rated(self._line, name)
            self.lines = [as_rated(line, name) if line["step"] >= self.comparable_from else line for line in self.lines]
            self.folder.rewrite_metrics(self.lines)
            self._diagnosis = Diagnosis.of(self.lines)

    def _last_step(self) -> int:
        return int(self.lines[-1]["step"]) if self.lines else 0

    def _before_and_after(self) -> Iterator[tuple[str, str]]:
        ends = [*self.evaluations[:1], *self.evaluations[1:][-1:]]
        shown = [(line, rows) for line in ends if (rows := self.folder.read_exams(int(line["step"])))]
        if not shown:
            return
        names = ["before", "after"] if len(shown) == 2 else [""]
        figures: dict[str, list[str]] = {}
        for name, (line, _) in zip(names, shown, strict=True):
            for label, figure in _scores(line).items():
                figures.setdefault(label, []).append(f"{figure} {name}".strip())
        yield from ((label, ", ".join(own)) for label, own in figures.items())
        yield "question", _excerpt(shown[0][1][0]["question"])
        yield "answer", _excerpt(shown[0][1][0]["answer"])
        for name, (_, (row, *_)) in zip(names, shown, strict=True):
            yield name or "response", _excerpt(row["response"]) + " [cut off]" * (row["stop"] == "length")


def _figures(metrics: Metrics, samples: int) -> str:
    figures = [f"{label} {figure}" for label, figure in _scores(metrics).items()]
    if "eval/accuracy" in metrics:
        low, high = metrics["eval/accuracy_low"], metrics["eval/accuracy_high"]
        figures[0] += f" (95% interval {low:.1%} to {high:.1%}) on {metrics['eval/prompts']} prompts"
    sampled = [f"pass@{samples}", f"majority@{samples}"]
    figures += [f"{name} {metrics[f'eval/{name}']:.1%}" for name in sampled if f"eval/{name}" in metrics]
    return ", ".join([*figures, f"{metrics['eval/response/truncated_fraction']:.0%} cut off at the length limit"])


def _scores(metrics: Metrics) -> dict[str, str]:
    """An evaluation's accuracy, and the mean of each reward that rates, by label."""
    figures = {"accuracy": f"{metrics['eval/accuracy']:.1%}"} if "eval/accuracy" in metrics else {}
    figures |= {f"mean score ({name})": f"{mean:.2f}" for name, mean in ratings_in(metrics, "eval/").items()}
    if not figures:
        return {"accuracy": "unknown (no answer was scored)"}
    if left_out := metrics["eval/unscored_traces"]:
        figures[next(iter(figures))] += f" ({left_out} unscored answers left out)"
    return figures


def _excerpt(text: str) -> str:
    half = SAMPLE_CHARACTERS // 2
    return text if len(text) <= SAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
