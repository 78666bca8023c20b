"""The loop's one outlet: it turns steps and evaluations into files and lines on the terminal."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rlkit.core.context import Context
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import UpdateResult
from rlkit.core.ratings import Ratings, as_rated, ratings_in
from rlkit.core.stopwatch import Stopwatch
from rlkit.core.trace import Credit, Evaluation, Group, Rollout, Trace, is_flat
from rlkit.records.bottleneck import bottleneck
from rlkit.records.diagnosis import Diagnosis
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import (
    Metrics,
    evaluation_metrics,
    has_evaluation,
    source_metrics,
    step_metrics,
    time_metrics,
)
from rlkit.records.terminal import Terminal
from rlkit.records.tracking import Tracker

SAMPLE_CHARACTERS = 400
_HELD_OUT = (
    ("eval/loss", "held-out loss", "{:.4f}"),
    ("eval/dpo/margin", "margin", "{:+.3f}"),
    ("eval/dpo/accuracy", "pairs in the right order", "{:.1%}"),
)


class Logger:
    def __init__(
        self,
        folder: RunFolder,
        terminal: Terminal,
        stop: StopSignal,
        project: str | None,
        whitens_noise: bool,
        by_source: bool = False,
    ) -> None:
        """`project` is one of Weights & Biases, `whitens_noise` is the algorithm's, and `by_source` for a mix."""
        self.folder, self.terminal, self.stop = folder, terminal, stop
        self.project, self.whitens_noise, self.by_source = project, whitens_noise, by_source
        self.lines = folder.read_metrics()
        self.comparable_from = 0  # the evaluations of earlier steps had other questions or settings
        self.ratings = Ratings()
        self._line: Metrics = {}
        self._phases: Metrics = {}  # the seconds of each, in this step
        self._first = self._last_step()  # the earliest step that this launch has gone on from
        self._began = time.monotonic()

    @contextmanager
    def recording(
        self, step: int, config_yaml: str, record: dict[str, Any], busy: dict[str, Stopwatch]
    ) -> Iterator[None]:
        """Go on from this step, whose own line is written again unless it is there with its evaluation."""
        with (
            self.folder.opened(step, config_yaml, record),
            closing(Tracker(self.project, self.folder.path, config_yaml, self.terminal.warn)) as self._tracker,
        ):
            self.lines, self._line, self._busy = self.folder.read_metrics(), {}, busy
            self._first, self._diagnosis = min(self._first, step), Diagnosis(self.lines)
            comparable = [line for line in self.lines if line["step"] >= self.comparable_from]
            self.ratings.names = {name for line in comparable for name in ratings_in(line) | ratings_in(line, "eval/")}
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"line": self._line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._line = state["line"]

    def begin_step(self, context: Context) -> None:
        self.terminal.begin_step(context.step, context.limits.steps)
        self._phases = {}
        for stopwatch in self._busy.values():
            stopwatch.lap()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.terminal.working_on(name)
        began = time.perf_counter()
        yield
        self._phases[name] = time.perf_counter() - began

    def step(
        self, context: Context, rollout: Rollout, credits: dict[Trace, list[Credit]], results: list[UpdateResult]
    ) -> None:
        busy = {part: stopwatch.lap() for part, stopwatch in self._busy.items()}
        taught = {trace for trace, own in credits.items() if any(credit.teaches for credit in own)}
        if self.whitens_noise and is_flat([trace.reward for trace in credits]):
            taught = set()
        self._note_ratings(rollout.sampled)
        metrics = step_metrics(rollout, taught, results, context.metrics, self.ratings)
        metrics |= time_metrics(metrics, results, self._phases, busy)
        self._line |= metrics | (source_metrics(rollout, self.ratings) if self.by_source else {})
        replayed = [group for group in rollout.kept if group[0].age]
        self.folder.write_rollouts(context.step, rollout.sampled + replayed, credits)
        self.terminal.step(context.step, context.limits.steps, metrics)
        if len(rollout.kept) < (wanted := context.limits.prompts_per_step):
            causes = ", ".join(f"{cause}: {count}" for cause, count in rollout.dropped.items())
            batch = f"trained on {len(rollout.kept)} of {wanted} groups" if rollout.kept else "nothing to train on"
            self.terminal.say(f"  {batch} after {rollout.refills} refills (dropped by {causes})", "dim")
        if metrics["updates_skipped"]:
            self.terminal.warn(f"{metrics['updates_skipped']} updates had a non-finite gradient and changed no weight.")

    def evaluation(self, step: int, evaluation: Evaluation) -> None:
        with self.stop.held_off():
            self._note_ratings([group for result in evaluation.sampled for group in result.groups])
            self._line |= evaluation_metrics(evaluation, self.ratings)
            if evaluation.sampled:
                self.folder.write_evaluation(step, evaluation.sampled)
        for name in evaluation.sets:
            own, label = evaluation.of(name), f" on {name}" if len(evaluation.sets) > 1 else ""
            samples = len(own.sampled[0].groups[0]) if own.sampled else 0
            figures = _figures(evaluation_metrics(own, self.ratings), samples)
            self.terminal.say(f"eval at step {step}{label}: {figures}", "bold")

    @contextmanager
    def ending_step(self, step: int) -> Iterator[None]:
        """On leaving, write the step's one line of metrics, with its evaluation if that has finished."""
        try:
            yield
        finally:
            with self.stop.held_off():
                self._write_line(step)

    def _write_line(self, step: int) -> None:
        line, self._line = self._line, {}
        if line and not self.has_logged(step):
            self.folder.write_metrics(step, line)
            self.lines.append({"step": step, **line})
            self._tracker.log(self.lines[-1])
            for finding in self._diagnosis.observe(self.lines[-1]):
                self.terminal.warn(str(finding))

    def has_logged(self, step: int) -> bool:
        return bool(self.lines) and self.lines[-1]["step"] == step

    @property
    def evaluations(self) -> list[Metrics]:
        return [line for line in self.lines if has_evaluation(line) and line["step"] >= self.comparable_from]

    def summary(self, places: dict[str, Path | None]) -> None:
        steps, taken = self._last_step(), round(time.monotonic() - self._began)
        earlier = f", after {self._first} in earlier launches" if self._first else ""
        self.terminal.say(f"\n{steps - self._first} steps in {timedelta(seconds=taken)}{earlier}", "bold")
        rows = [(label, str(path)) for label, path in places.items() if path and path.exists()]
        found = [(f"at step {each.step}", str(each)) for each in Diagnosis(self.lines).findings.values()]
        if slowest := bottleneck(self.lines):
            found.append(("bottleneck", str(slowest)))
        self.terminal.table([*self._before_and_after(), *found, *rows])

    def _note_ratings(self, groups: list[Group]) -> None:
        known = set(self.ratings.names)
        self.ratings.observe(trace for group in groups for trace in group)
        for name in sorted(self.ratings.names - known):
            self._line = as_rated(self._line, name)
            self.lines = [as_rated(line, name) if line["step"] >= self.comparable_from else line for line in self.lines]
            self.folder.rewrite_metrics(self.lines)
            self._diagnosis = Diagnosis(self.lines)

    def _last_step(self) -> int:
        return int(self.lines[-1]["step"]) if self.lines else 0

    def _before_and_after(self) -> Iterator[tuple[str, str]]:
        ends = [*self.evaluations[:1], *self.evaluations[1:][-1:]]
        names = ["before", "after"] if len(ends) == 2 else [""] * len(ends)
        figures: dict[str, list[str]] = {}
        for name, line in zip(names, ends, strict=True):
            for label, figure in (_scores(line) | _losses(line) | _accuracy_by_set(line)).items():
                figures.setdefault(label, []).append(f"{figure} {name}".strip())
        yield from ((label, ", ".join(own)) for label, own in figures.items())
        logs = zip(names, (self.folder.read_evaluation(int(line["step"])) for line in ends), strict=True)
        if shown := [(name, rows[0]) for name, rows in logs if rows]:
            yield "question", _excerpt(shown[0][1]["question"])
            yield "answer", _excerpt(shown[0][1]["answer"])
        for name, row in shown:
            ending = " [cut off]" if row["stop"] == "length" else ""
            yield name or "response", _excerpt(row["response"]) + ending


def _figures(metrics: Metrics, samples: int) -> str:
    """`samples` is the number for each prompt, and 0 if none were sampled."""
    figures = [f"{label} {figure}" for label, figure in (_scores(metrics) | _losses(metrics)).items()]
    if not samples:
        return f"{', '.join(figures)}, on {metrics['eval/prompts']} rows"
    if "eval/accuracy" in metrics:
        low, high = metrics["eval/accuracy_low"], metrics["eval/accuracy_high"]
        figures[0] += f" (95% interval {low:.1%} to {high:.1%}) on {metrics['eval/prompts']} prompts"
    sampled = [f"pass@{samples}", f"majority@{samples}"]
    figures += [f"{name} {metrics[f'eval/{name}']:.1%}" for name in sampled if f"eval/{name}" in metrics]
    return ", ".join([*figures, f"{metrics['eval/response/truncated_fraction']:.0%} cut off at the length limit"])


def _scores(metrics: Metrics) -> dict[str, str]:
    """An evaluation's accuracy, and the mean of each reward that rates, by label."""
    if "eval/unscored_traces" not in metrics:  # nothing was sampled
        return {}
    figures = {"accuracy": f"{metrics['eval/accuracy']:.1%}"} if "eval/accuracy" in metrics else {}
    figures |= {f"mean score ({name})": f"{mean:.2f}" for name, mean in ratings_in(metrics, "eval/").items()}
    if not figures:
        return {"accuracy": "unknown (no answer was scored)"}
    if left_out := metrics["eval/unscored_traces"]:
        figures[next(iter(figures))] += f" ({left_out} unscored answers left out)"
    return figures


def _losses(metrics: Metrics) -> dict[str, str]:
    return {label: form.format(metrics[name]) for name, label, form in _HELD_OUT if name in metrics}


def _accuracy_by_set(metrics: Metrics) -> dict[str, str]:
    sets = (name.split("/")[1] for name in metrics if re.fullmatch(r"eval/[^/]+/accuracy_low", name))
    return {f"accuracy on {name}": f"{metrics[f'eval/{name}/accuracy']:.1%}" for name in sets}


def _excerpt(text: str) -> str:
    half = SAMPLE_CHARACTERS // 2
    return text if len(text) <= SAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
