"""What a merged export records of its adapters: bf16 rounds away any change below about 6e-5 to a weight of 0.02."""

import json
from pathlib import Path

RECORD = "merged_adapters.json"
LEAST_KEPT = 0.9  # of what the adapters add, for weights in bf16 to count as the trained model


def record_kept_share(export: Path, share: float) -> None:
    (export / RECORD).write_text(json.dumps({"share_kept_in_bf16": round(share, 4)}))


def kept_share(folder: Path) -> float:
    """Of the adapters that were merged into this model, once it is rounded to bf16. 1 for any other model."""
    file = folder / RECORD
    return json.loads(file.read_text())["share_kept_in_bf16"] if file.exists() else 1.0
