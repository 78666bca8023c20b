"""Adapters fit only the weights that they were trained on, so a checkpoint records which those were."""

import json
from pathlib import Path

RECORD = "base.json"


def record_base(checkpoint: Path, digest: str) -> None:
    (checkpoint / RECORD).write_text(json.dumps({"weights_digest": digest}))


def recorded_base(checkpoint: Path) -> str | None:
    """The base's `weights_digest`. Checkpoints of earlier releases have none."""
    file = checkpoint / RECORD
    return json.loads(file.read_text())["weights_digest"] if file.exists() else None


def wrong_base(base: Path, remedy: str) -> str:
    return (
        f"{base} does not hold the weights that the adapters were trained on. If it is the model/ of a run that has "
        f"been extended since, export that run's earlier checkpoint. Then {remedy}."
    )
