"""SFT on a few rows and then RL on the rest, on ten intents of BANKING77 (Casanueva et al. 2020, CC BY 4.0).

    python tools/bench_warm_start.py FOLDER [--seeds 0 1 2]
    python tools/bench_warm_start.py FOLDER --mixed

FOLDER has its train.csv and test.csv. `--mixed` trains instead on sums and on three of the intents in one run.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from typing import Any

import rlkit
from rlkit.data.loading import Split
from rlkit.envs.arithmetic import arithmetic

Rows = list[dict[str, str]]
INTENTS, SHOTS = 10, 10
COMMON = {
    "task.prompt_template": 'A bank customer writes: "{prompt}"\nWhich intent is it?',
    "task.instruction": None,
    "rollout.max_response_tokens": 16,
    "trainer.lr_schedule": "linear",
}
SFT = {"algorithm": "sft", "trainer.steps": 30, "trainer.lr": 2e-4}
RL = {"algorithm": "dapo", "trainer.steps": 20, "rollout.max_refills": 1}
ONE_WORD = {"change_pin": "pin", "exchange_rate": "exchange", "request_refund": "refund"}


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{"prompt": row["text"].strip(), "answer": row["category"]} for row in csv.DictReader(file)]


def warm_start(folder: Path, seed: int, output: Path) -> str:
    """The intents are drawn once. The seed picks the rows for SFT, and seeds both runs."""
    train, test = read(folder / "train.csv"), read(folder / "test.csv")
    intents = random.Random(0).sample(sorted({row["answer"] for row in train}), INTENTS)
    train, test = ([row for row in rows if row["answer"] in intents] for rows in (train, test))
    rng = random.Random(seed)
    few = [row for intent in intents for row in rng.sample([row for row in train if row["answer"] == intent], SHOTS)]
    rest = [row for row in train if row not in few]
    warm = rlkit.train(COMMON | SFT | {"seed": seed, "output_dir": output / "sft"}, data=few)
    settings = COMMON | RL | {"seed": seed, "output_dir": output / "rl", "model.path": warm.model}
    result = rlkit.train(settings, data=rest, eval_data=test, rewards="label")
    return f"seed {seed}: {result.metrics[0]['eval/accuracy']:.1%} after SFT, {result.final:.1%} after RL"


def mixed(folder: Path, seed: int, output: Path) -> str:
    def sources(split: Split, file: str) -> dict[str, Rows]:
        sums = [{"prompt": task.messages[0]["content"], "answer": task.answer} for task in arithmetic(split)]
        labels = [row | {"answer": ONE_WORD[row["answer"]]} for row in read(folder / file) if row["answer"] in ONE_WORD]
        return {"sums": sums, "labels": labels}

    question = 'A bank customer writes: "{prompt}"\nWhich topic is it: pin, exchange or refund? Answer with one word.'
    settings: dict[str, Any] = {
        "task.train.sums.rewards": "last_number",
        "task.train.labels.rewards": "label",
        "task.train.labels.prompt_template": question,
        "task.train.sums.weight": 1,
        "task.train.labels.weight": 1,
        "task.instruction": None,
        "rollout": {"max_response_tokens": 48, "max_refills": 1},
        "trainer": {"steps": 14, "prompts_per_step": 10, "lr_schedule": "linear"},
        "eval": {"max_prompts": 120, "max_response_tokens": 200},
    }
    data = {"data": sources("train", "train.csv"), "eval_data": sources("eval", "test.csv")}
    first, *_, last = rlkit.train(settings | {"seed": seed, "output_dir": output}, **data).metrics  # type: ignore[arg-type]
    figures = (
        f"{name} {first[f'eval/{name}/accuracy']:.1%} to {last[f'eval/{name}/accuracy']:.1%}" for name in data["data"]
    )
    return f"seed {seed}: {', '.join(figures)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--mixed", action="store_true")
    args = parser.parse_args()
    found = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as output:
            found.append((mixed if args.mixed else warm_start)(args.folder, seed, Path(output)))
    print("\n".join(found))


if __name__ == "__main__":
    main()
