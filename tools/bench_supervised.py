"""Time a step of SFT and of DPO in rlkit, beside TRL's SFTTrainer and DPOTrainer.

    python tools/bench_supervised.py --gsm8k train.jsonl [--steps 3]

Both get the same model, dtype, rows and threads, and make one update a step on all the rows. They take turns, step by
step, after one step each to warm up. TRL runs at several micro-batch sizes, and its fastest counts.
"""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file
from tools.bench import MODEL
from tools.bench_trainers import Job, started

ROWS = 8


def jobs(model: str, gsm8k: Path) -> dict[str, Job]:
    """The rows are plain text, so that not even a template's opening is shared."""
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()[:500]]
    firsts = {row["question"].split()[0]: row for row in rows if 350 < len(row["question"] + row["answer"]) < 450}
    solved = [{"prompt": row["question"], "completion": f" {row['answer']}"} for row in firsts.values()][:ROWS]
    pairs = [
        {
            "prompt": f"{row['prompt']}{row['completion']}\n\n{following['prompt']}",
            "chosen": following["completion"],
            "rejected": row["completion"],
        }
        for row, following in zip(solved[::2], solved[1::2], strict=True)
    ]
    return {
        name: Job("TRL", model, [], 0, 1, algorithm=name, rows=own) for name, own in (("sft", solved), ("dpo", pairs))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for name, job in jobs(args.model, args.gsm8k).items():
        lengths = {key: statistics.mean(len(tokenizer.encode(row[key])) for row in job.rows) for key in job.rows[0]}
        print(f"{name}: {len(job.rows)} rows, with mean tokens {lengths}")
        sizes = (1, len(job.rows) // 2, len(job.rows))
        runs = {f"TRL, {size} at a time": replace(job, micro_batch=size) for size in sizes}
        runs["rlkit"] = replace(job, trainer="rlkit", micro_batch=1024)
        with ExitStack() as stack:
            takers = {label: stack.enter_context(started(own)) for label, own in runs.items()}
            turns = [{label: take().seconds for label, take in takers.items()} for _ in range(args.steps + 1)][1:]
        medians = {label: statistics.median(turn[label] for turn in turns) for label in runs}
        for label, median in medians.items():
            ratios = [turn[label] / turn["rlkit"] for turn in turns]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"  {label}: {median:.2f} s, {ratio} times rlkit's", flush=True)


if __name__ == "__main__":
    main()
