"""Rewards whose scores do not mean right or wrong, such as a judge's 1 to 5. They have a mean, and no accuracy."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from rlkit.core.trace import Trace


@dataclass
class Ratings:
    """A verdict is from 0 to 1, or -1 for wrong. A reward that gives any other score is a rating from then on."""

    names: set[str] = field(default_factory=set)

    def observe(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            score = trace.correctness
            if score is not None and not (-1e-6 <= score <= 1 + 1e-6 or score == -1) and not self._rater(trace):
                self.names.update([name for name, own in trace.scores.items() if own == score][:1])

    def with_verdicts(self, traces: Iterable[Trace]) -> list[Trace]:
        return [trace for trace in traces if not self._rater(trace)]

    def means(self, traces: Iterable[Trace]) -> dict[str, float]:
        scores: dict[str, list[float]] = {}
        for trace in traces:
            if trace.correctness is not None and (name := self._rater(trace)):
                scores.setdefault(name, []).append(trace.correctness)
        return {name: fmean(own) for name, own in scores.items()}

    def _rater(self, trace: Trace) -> str | None:
        given = (name for name, score in trace.scores.items() if score is not None and score == trace.correctness)
        return next((name for name in given if name in self.names), None)


def ratings_in(line: dict[str, float], prefix: str = "") -> dict[str, float]:
    """By reward, the mean score of each that rates."""
    start = f"{prefix}rating/"
    return {name.removeprefix(start): value for name, value in line.items() if name.startswith(start)}


def as_rated(line: dict[str, float], reward: str) -> dict[str, float]:
    """A line from before a reward was seen to rate, when its lowest score, 1, passed for a right answer."""
    parts = [name.removesuffix(f"score/{reward}") for name in line if f"/{name}".endswith(f"/score/{reward}")]
    false = tuple(part + name for part in parts for name in ("accuracy", "pass@", "avg@", "majority@"))
    means = {f"{part}rating/{reward}": line[f"{part}score/{reward}"] for part in parts}
    return {name: value for name, value in line.items() if not name.startswith(false)} | means
