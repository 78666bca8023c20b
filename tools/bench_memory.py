"""The memory plan against the measured peak of a whole process, on a CPU. No response stops before its limit."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# The plan is for responses that run to their limit and groups that all train.
PLUGIN = """
import rlkit
from rlkit.model import pretrained

pretrained.declared_stop_ids = pretrained.template_stop_ids = lambda *_: frozenset()

@rlkit.reward("random")
def random(trace, context):
    return context.rng.random()
"""
JOB = ["algorithm=grpo", "task.rewards=random", "task.eval=null", "trainer.steps=2", "cluster.device=cpu"]


def measure(overrides: list[str]) -> tuple[float, float]:
    """Planned and measured, in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "endless.py").write_text(PLUGIN)
        command = [sys.executable, "-m", "rlkit", *JOB, "plugins=endless.py", "output_dir=run", *overrides]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        shown = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status or not (planned := re.search(r"memory +fits: up to ([\d.]+) GiB", shown)):
        sys.exit(shown)
    return float(planned[1]), usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["smollm2_135m", "smollm2_360m"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[0, 16], help="of LoRA")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    for model in args.models:
        for rank in args.ranks:
            planned, peak = measure([f"model={model}", f"model.lora.rank={rank}", *args.overrides])
            print(
                f"{model}, rank {rank}: planned {planned:.1f} GiB, peak {peak:.2f} GiB, {planned / peak - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
