"""Six intents of BANKING77 (Casanueva et al. 2020, CC BY 4.0), from the folder with its train.csv and test.csv.

python -m rlkit --config-dir examples --config-name banking77 task.generator.banking77.folder=PATH
"""

import csv
import re
from pathlib import Path

import rlkit

LABELS = {
    "card_arrival": "delivery",
    "change_pin": "pin",
    "exchange_rate": "exchange",
    "request_refund": "refund",
    "terminate_account": "close",
    "lost_or_stolen_card": "lost",
}


@rlkit.generator("banking77")
def banking77(split: str, *, folder: str) -> list[rlkit.Task]:
    """The customers' questions that have one of the six intents. Those of test.csv are held out."""
    with Path(folder, "train.csv" if split == "train" else "test.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in LABELS]
    return [rlkit.Task([{"role": "user", "content": row["text"].strip()}], LABELS[row["category"]]) for row in rows]


@rlkit.reward("intent")
def intent(trace: rlkit.Trace) -> float:
    """1 if the reply names the right label and no other."""
    named = set(re.findall(r"\w+", trace.response.lower())) & set(LABELS.values())
    return float(named == {trace.task.answer})
