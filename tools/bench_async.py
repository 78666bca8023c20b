"""Staleness 1 against staleness 0, with an environment that waits as a remote sandbox would.

A first run without waiting sets the wait, so that a rollout takes about as long as an update. On a CPU the
sampler and the learner have half of the cores each, in both runs, as they would have half of the GPUs.
"""

import argparse
import asyncio
import statistics
import tempfile
from contextlib import redirect_stdout
from io import StringIO

import torch

import rlkit
from rlkit.cluster.process import usable_cores

JOB = ["algorithm=grpo", "task.rewards=random", "task.eval=null", "task.environment=waits", "trainer.save_every=0"]
JOB += ["rollout.max_response_tokens=8", "trainer.minibatches=1"]


@rlkit.environment("waits")
async def waits(task: rlkit.Task, chat: rlkit.Chat, *, seconds: float = 0.0) -> None:
    await chat.reply()
    await asyncio.sleep(seconds)


@rlkit.reward("random")
def random(trace: rlkit.Trace, context: rlkit.Context) -> float:
    return context.rng.random()


def measure(steps: int, *overrides: str) -> dict[str, float]:
    """Mean seconds. The first step waits for its own rollout and the last has none beside it, so both are left out."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        lines = rlkit.train([*JOB, f"trainer.steps={steps + 2}", f"output_dir={folder}/run", *overrides]).metrics[1:-1]
    phases = ("step", "rollout", "credit", "update", "drain", "publish")
    return {phase: statistics.mean(line[f"time/{phase}"] for line in lines) for phase in phases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--threads", type=int, default=max(1, usable_cores() // 2), help="for each of the two")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    quick, steps = measure(2, *args.overrides), []
    wait = max(0.0, quick["credit"] + quick["update"] - quick["rollout"])
    print(f"Each episode waits {wait:.1f} s.")
    for staleness in (0, 1):
        own = [f"rollout.max_staleness={staleness}", f"task.environment.waits.seconds={wait}"]
        seconds = measure(args.steps, *own, *args.overrides)
        steps.append(seconds["step"])
        print(f"staleness {staleness}: " + ", ".join(f"{phase} {taken:.2f} s" for phase, taken in seconds.items()))
    print(f"Staleness 1 is {steps[0] / steps[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
