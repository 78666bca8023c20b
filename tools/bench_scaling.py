"""How a step's time and memory grow with the prompts and with the response, and what Ray adds to it."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

PLUGIN = """
import rlkit

@rlkit.reward("random")
def random(trace, context):
    return context.rng.random()
"""
JOB = ["algorithm=grpo", "task.rewards=random", "plugins=noise.py", "task.eval=null", "cluster.device=cpu"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*overrides: str) -> tuple[dict[str, float], float]:
    """The medians of a run's metrics after its first step, and its peak memory in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "noise.py").write_text(PLUGIN)
        command = [sys.executable, "-m", "rlkit", *JOB, "output_dir=run", *overrides]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("the run failed")
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()][1:]
    return {key: statistics.median(line[key] for line in lines) for key in lines[0]}, usage.ru_maxrss / 2**20


def prompts() -> None:
    for count, steps in ((4, 6), (40, 2)):
        metrics, peak = run(f"trainer.prompts_per_step={count}", "trainer.minibatches=1", f"trainer.steps={steps}")
        print(f"{count} prompts: {metrics['time/step']:.1f} s, {peak:.2f} GiB", flush=True)


def lengths() -> None:
    for tokens in (512, 1024, 2048, 4096):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(f"{tokens} tokens: a pass adds {process.submit(_one_pass, tokens).result():.2f} GiB", flush=True)


def ray() -> None:
    metrics, _ = run("cluster=ray_cpu", "trainer.steps=6")
    print(", ".join(f"{key} {value:.2f}" for key, value in metrics.items() if key.startswith("time/")))


def _one_pass(tokens: int) -> float:
    """Forward and back over one response, above the peak of a very short one."""
    import numpy as np
    import torch

    from rlkit.core.protocols import Sample
    from rlkit.model.cpu import keep_freed_memory
    from rlkit.model.loading import load_policy
    from rlkit.model.pretrained import Pretrained
    from rlkit.model.spec import PolicySpec
    from rlkit.model.train.engine import Host
    from rlkit.records.terminal import quiet_libraries

    keep_freed_memory()
    with quiet_libraries():
        (model := Pretrained(MODEL)).fetch_weights()
        spec = PolicySpec(model.folder, "fp32", frozenset(), tokens, 1, 1.0, tokens, None, 0, 0, False)  # type: ignore[arg-type]
        policy = load_policy(spec, torch.device("cpu"), Host(), print)
    peaks = []
    for size in (2, tokens):
        policy([Sample.unweighted(np.arange(size + 1, dtype=np.int32))])[0].sum().backward()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    return peaks[1] - peaks[0]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prompts, lengths, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
