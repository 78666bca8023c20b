"""What a finished job hands back."""

import math
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Result:
    output_dir: Path | None = None  # None after a dry run
    metrics: list[dict[str, float]] = field(default_factory=list)  # the lines of metrics.jsonl
    chosen: str | None = None  # log.final_metric

    @property
    def metric(self) -> str:
        evaluated = any("eval/accuracy" in line for line in self.metrics)
        return self.chosen or ("eval/accuracy" if evaluated else "reward/mean")

    @property
    def final(self) -> float:
        """The last value of `metric`, or NaN if it has none."""
        return next((line[self.metric] for line in reversed(self.metrics) if self.metric in line), math.nan)
