"""What is recorded of adapters.

They fit only the weights that they were trained on, so a checkpoint records which those were. And bf16 rounds away
any change below about 6e-5 to a weight of 0.02, so a merged export records how much of them bf16 would keep.
"""

import json
from pathlib import Path

BASE_RECORD = "base.json"
MERGE_RECORD = "merged_adapters.json"
LEAST_KEPT = 0.9  # of what the adapters add, for weights in bf16 to count as the trained model


def record_base(checkpoint: Path, digest: str) -> None:
    (checkpoint / BASE_RECORD).write_text(json.dumps({"weights_digest": digest}))


def recorded_base(checkpoint: Path) -> str | None:
    """The base's `weights_digest`. Checkpoints of earlier releases have none."""
    file = checkpoint / BASE_RECORD
    return json.loads(file.read_text())["weights_digest"] if file.exists() else None


def wrong_base(base: Path, remedy: str) -> str:
    return (
        f"{base} does not hold the weights that the adapters were trained on. If it is the model/ of a run that has "
        f"been extended since, export that run's earlier checkpoint. Then {remedy}."
    )


def record_kept_share(export: Path, share: float) -> None:
    (export / MERGE_RECORD).write_text(json.dumps({"share_kept_in_bf16": round(share, 4)}))


def kept_share(folder: Path) -> float:
    """Of the adapters that were merged into this model, once it is rounded to bf16. 1 for any other model."""
    file = folder / MERGE_RECORD
    return json.loads(file.read_text())["share_kept_in_bf16"] if file.exists() else 1.0
