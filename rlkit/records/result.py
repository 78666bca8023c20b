"""What a finished job hands back."""

import math
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Result:
    output_dir: Path | None = None  # None after a dry run
    metrics: list[dict[str, float]] = field(default_factory=list)  # the lines of metrics.jsonl
    chosen: str | None = None  # log.final_metric
    model: Path | None = None  # the export of the last step; None if nothing was trained
    best: Path | None = None  # the export of the best step; None without trainer.keep_best

    @property
    def metric(self) -> str:
        names = dict.fromkeys(name for line in reversed(self.metrics) for name in line)
        evaluated = [name for name in names if name == "eval/accuracy" or name.startswith("eval/rating/")]
        if self.chosen or not evaluated:
            losses = [name for name in ("eval/loss", "loss/total") if name in names and "reward/mean" not in names]
            return self.chosen or next(iter(losses), "reward/mean")
        return evaluated[0] if len(evaluated) == 1 else "eval/reward/mean"

    @property
    def final(self) -> float:
        """The last value of `metric`, or NaN if it has none."""
        return next((line[self.metric] for line in reversed(self.metrics) if self.metric in line), math.nan)
