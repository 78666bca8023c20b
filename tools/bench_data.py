"""Time a run's first step on large Parquet files in DAPO's layout, and measure the memory that they add.

python tools/bench_data.py [ROWS ...]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

SIZES = [18, 180_000, 1_800_000]  # the first is the baseline
TINY_STEP = ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.max_response_tokens=2", "rollout.max_refills=0"]


def write(path: Path, rows: int) -> None:
    """Distinct prompts of about 500 characters, in row groups of 100,000."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(3000)]
    stories = [" ".join(rng.choices(words, k=80)) for _ in range(20_000)]

    def group(start: int) -> pyarrow.Table:
        return pyarrow.Table.from_pylist(
            [
                {
                    "data_source": "math_dapo",
                    "prompt": [{"role": "user", "content": f"Problem {row}. {rng.choice(stories)}"}],
                    "reward_model": {"ground_truth": str(row % 1000), "style": "rule"},
                    "extra_info": {"index": f"{row:036d}"},
                }
                for row in range(start, min(start + 100_000, rows))
            ]
        )

    with pyarrow.parquet.ParquetWriter(path, group(rows - 1).schema) as writer:
        for start in range(0, rows, 100_000):
            writer.write_table(group(start))


def first_step(data: Path) -> tuple[float, float]:
    """Seconds until the process has finished one very small step, and its peak memory in GiB."""
    command = [sys.executable, "-m", "rlkit", "task=custom", f"task.train={data}", f"output_dir={data.parent / 'run'}"]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*command, *TINY_STEP], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("the run failed")
    return time.perf_counter() - began, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


if __name__ == "__main__":
    print("| Rows | File, MB | Whole process, s | Peak memory, GiB |\n|---|---|---|---|")
    for size in map(int, sys.argv[1:] or SIZES):
        with tempfile.TemporaryDirectory() as folder:
            write(file := Path(folder, "data.parquet"), size)
            seconds, peak = first_step(file)
            print(f"| {size:,} | {file.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak:.2f} |", flush=True)
