"""The loop's one outlet: it turns steps and evaluations into files and lines on the terminal."""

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
from rlkit.core.trace import Credit, EvalResult, Group, Rollout, Trace, is_flat
from rlkit.records.bottleneck import bottleneck
from rlkit.records.diagnosis import Diagnosis
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import Metrics, evaluation_metrics, has_evaluation, step_metrics, time_metrics
from rlkit.records.terminal import Terminal
from rlkit.records.tracking import Tracker

SAMPLE_CHARACTERS = 400


class Logger:
    def __init__(
        self, folder: RunFolder, terminal: Terminal, stop: StopSignal, project: str | None, whitens_noise: bool
    ) -> None:
        """`project` is one of Weights & Biases, and `whitens_noise` is the algorithm's."""
        self.folder, self.terminal, self.stop = folder, terminal, stop
        self.project, self.whitens_noise = project, whitens_noise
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
        self._line |= metrics
        replayed = [group for group in rollout.kept if group[0].age]
        self.folder.write_rollouts(context.step, rollout.sampled + replayed, credits)
        self.terminal.step(context.step, context.limits.steps, metrics)
        if len(rollout.kept) < (wanted := context.limits.prompts_per_step):
            causes = ", ".join(f"{cause}: {count}" for cause, count in rollout.dropped.items())
            batch = f"trained on {len(rollout.kept)} of {wanted} groups" if rollout.kept else "nothing to train on"
            self.terminal.say(f"  {batch} after {rollout.refills} refills (dropped by {causes})", "dim")
        if metrics["updates_skipped"]:
            self.terminal.warn(f"{metrics['updates_skipped']} updates had a non-finite gradient and changed no weight.")

    def evaluation(self, step: int, results: list[EvalResult]) -> None:
        with self.stop.held_off():
            self._note_ratings([group for result in results for group in result.groups])
            self._line |= evaluation_metrics(results, self.ratings)
            self.folder.write_evaluation(step, results)
        for result in results:
            name = f" on {result.name}" if len(results) > 1 else ""
            figures = _figures(evaluation_metrics([result], self.ratings), len(result.groups[0]))
            self.terminal.say(f"eval at step {step}{name}: {figures}", "bold")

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
        shown = [(line, rows) for line in ends if (rows := self.folder.read_evaluation(int(line["step"])))]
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
            ending = " [cut off]" if row["stop"] == "length" else ""
            yield name or "response", _excerpt(row["response"]) + ending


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
