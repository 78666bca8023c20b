"""What a finished job hands back."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Result:
    output_dir: Path | None = None  # None after a dry run
    metrics: list[dict[str, float]] = field(default_factory=list)  # the lines of metrics.jsonl
