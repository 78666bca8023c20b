"""Steps that mostly wait: episodes with log-normal waits, a reward of 1 s, and a filter that drops half of the groups.

    python tools/bench_stream.py [--baseline FOLDER] [--paused] [KEY=VALUE ...]

A rollout is compared with two ideals, worked out from the waits of the groups that it used. The chain is the time that
they would take with no overhead if each were launched when the one that it replaces was dropped. The slowest group is
the least that any scheduler could take. The model is tiny, so that nearly all of the time is the scheduler's doing.
"""

import argparse
import asyncio
import heapq
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import fmean

import rlkit

ROOT = Path(__file__).resolve().parents[1]
PROMPTS, REWARD_SECONDS = 8, 1.0
JOB = ["task=custom", "task.rewards=slow", "task.environment=waits", "cluster.device=cpu", "trainer.save_every=0"]
JOB += [f"trainer.prompts_per_step={PROMPTS}", "rollout.group_size=4", "rollout.max_response_tokens=8"]
JOB += ["rollout.max_refills=9"]
WAITS: defaultdict[tuple[int, str], list[float]] = defaultdict(list)  # by step and prompt


@rlkit.environment("waits")
async def waits(task: rlkit.Task, chat: rlkit.Chat, *, median: float = 0.5, sigma: float = 0.75) -> None:
    await chat.reply()
    WAITS[chat.context.step, task.answer].append(seconds := median * chat.context.rng.lognormal(0, sigma))
    await asyncio.sleep(seconds)


@rlkit.reward("slow")
async def slow(trace: rlkit.Trace, context: rlkit.Context) -> float:
    """The groups of even prompts are flat."""
    await asyncio.sleep(REWARD_SECONDS)
    return context.rng.random() * (int(trace.task.answer) % 2)


def ideals(folder: Path, step: int) -> tuple[float, float]:
    """The longest chain, and the slowest group."""
    rows = map(json.loads, (folder / f"rollouts/step_{step:06d}.jsonl").read_text().splitlines())
    groups = {row["answer"]: row["kept"] for row in rows}
    seconds = {answer: max(WAITS[step, answer], default=0) + REWARD_SECONDS for answer in groups}
    starts, chain = [0.0] * PROMPTS, 0.0
    for answer, kept in groups.items():
        end = (heapq.heappop(starts) if starts else 0) + seconds[answer]
        chain = max(chain, end)
        if not kept:
            heapq.heappush(starts, end)
    return chain, max(seconds.values())


def train(overrides: list[str]) -> dict[str, float]:
    """Mean seconds, over all steps."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        lines = rlkit.train([*JOB, *overrides, f"output_dir={folder}/run"]).metrics
        chains, slowest = zip(*(ideals(Path(folder, "run"), int(line["step"])) for line in lines), strict=True)
    found = {name: fmean(line[f"time/{name}"] for line in lines) for name in ("step", "rollout")}
    worst = max(line["time/rollout"] / chain for line, chain in zip(lines, chains, strict=True))
    return found | {"chain": fmean(chains), "slowest": fmean(slowest), "worst": worst}


def measure(checkout: Path, overrides: list[str]) -> dict[str, float]:
    """In a process that imports the rlkit of this checkout."""
    command, env = [sys.executable, __file__, "--here", *overrides], os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def make_job(folder: Path) -> list[str]:
    sys.path.append(str(ROOT))
    from tests.support.models import tiny

    rows = (json.dumps({"prompt": str(number), "answer": str(number)}) for number in range(2000))
    (folder / "data.jsonl").write_text("\n".join(rows))
    return [f"model.path={tiny.make_model(folder / 'tiny')}", f"task.train={folder / 'data.jsonl'}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--baseline", type=Path, help="another checkout of rlkit, to compare with")
    parser.add_argument("--paused", action="store_true", help="compare stalenesses under rollout.pause_for_updates")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    if args.here:
        return print(json.dumps(train(args.overrides)))
    with tempfile.TemporaryDirectory() as folder:
        job = [*make_job(Path(folder)), f"trainer.steps={args.steps}", *args.overrides]
        if args.paused:
            for staleness in (1, 2, 4):
                found = measure(ROOT, [*job, f"rollout.max_staleness={staleness}", "rollout.pause_for_updates=true"])
                print(f"Staleness {staleness}: a step takes {found['step']:.2f} s.", flush=True)
            return None
        ours = measure(ROOT, job)
        print(f"A step takes {ours['step']:.2f} s, and its rollout {ours['rollout']:.2f} s.")
        print(f"That is {ours['rollout'] / ours['chain']:.2f} of the longest chain ({ours['worst']:.2f} at worst),")
        print(f"and {ours['rollout'] / ours['slowest']:.2f} of the slowest group.", flush=True)
        if args.baseline:
            theirs = measure(args.baseline.resolve(), job)["step"]
            print(f"The baseline's step takes {theirs:.2f} s, which is {theirs / ours['step']:.2f} times as long.")
    return None


if __name__ == "__main__":
    main()
