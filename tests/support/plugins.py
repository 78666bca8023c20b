"""Components that the tests load as a user's plugin file."""

import asyncio
import os
import random
import re
import subprocess
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

import rlkit


@rlkit.reward("checksum")
def checksum(trace):
    """Differs between almost any two responses."""
    return zlib.crc32(trace.branches[0].tokens.tobytes()) % 1000 / 1000


@rlkit.reward("constant")
def constant(trace, *, value: float = 0.0):
    return value


@rlkit.reward("echo")
def echo(trace):
    """Special tokens before the answer do not count against it."""
    return float(re.sub("<.*?>", "", trace.response).startswith(trace.task.answer))


@rlkit.reward("even_rows_vary")
def even_rows_vary(trace):
    return 0.0 if trace.task.info["row"] % 2 else checksum(trace)


@rlkit.loss("scaled_ppo")
def scaled_ppo(tokens: rlkit.LossInputs, clip: rlkit.ClipRange, *, scale: float = 1.0):
    r, a = tokens.ratio, tokens.advantages
    return -scale * (r * a).minimum(r.clamp(1 - clip.low, 1 + clip.high) * a)


@rlkit.reward("fails_at")
def fails_at(trace, context, *, step: int):
    return checksum(trace) / (context.step != step)


@rlkit.reward("sometimes")
def sometimes(trace):
    return None if trace.length % 2 else checksum(trace)


@rlkit.reward("dice")
def dice(trace, context):
    return random.random() + context.rng.random()


@rlkit.shaper("breaks")
def breaks(group, context):
    return {1: [trace.reward for trace in group]}[context.step]


@rlkit.loss("not_a_number")
def not_a_number(tokens):
    return tokens.logprobs * float("nan")


@rlkit.advantage("running_baseline", scope="group")
class RunningBaseline:
    def __init__(self):
        self.mean = np.zeros(1)

    def __call__(self, group):
        self.mean = 0.9 * self.mean + 0.1 * np.mean([trace.reward for trace in group])
        return [trace.reward - self.mean[0] for trace in group]

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Counting:
    calls = 0

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


@rlkit.reward("drifting")
class Drifting(Counting):
    """It depends on how often it was called, and on each global generator. A quarter of the groups come out flat."""

    def __call__(self, trace):
        self.calls += 1
        noise = random.random() + np.random.random() + torch.rand(()).item()
        return 0.0 if trace.task.answer == "2" else checksum(trace) + noise + self.calls % 7


@rlkit.loss("fading")
class Fading(Counting):
    def __call__(self, tokens, clip):
        self.calls += 1
        return scaled_ppo(tokens, clip) / self.calls


@rlkit.shaper("signals")
def signals(group, context, *, step: int, number: int):
    if context.step == step:
        os.kill(os.getpid(), number)
    return [trace.reward for trace in group]


@rlkit.reward("hangs")
def hangs(trace, context, *, step: int, marker: str):
    """It waits on a process of its own, whose id it leaves in a file."""
    if context.step == step:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(f"{marker}.{child.pid}").touch()
        child.wait()
    return checksum(trace)


@rlkit.loss("stalls")
def stalls(tokens, clip, *, marker: str):
    Path(marker).touch()
    time.sleep(600)


@rlkit.shaper("resident_memory")
def resident_memory(group, context):
    context.log("rss_mib", psutil.Process().memory_info().rss / 2**20)
    return [trace.reward for trace in group]


@rlkit.shaper("kills_workers")
@dataclass
class KillsWorkers:
    """In the middle of each of these steps, the first time round, it kills an actor that works in this folder."""

    steps: dict[str, int]

    def __call__(self, group, context):
        for kind in [kind for kind, step in self.steps.items() if step == context.step]:
            del self.steps[kind]
            family = [p for p in psutil.process_iter(["cwd", "name"]) if p.info["cwd"] == str(Path.cwd())]
            next(p for p in family if p.info["name"].startswith(f"ray::{kind}"[:15])).kill()
        return [trace.reward for trace in group]


@rlkit.reward("peaks_at")
def peaks_at(trace, context, *, step: int):
    return 1 / (1 + abs(context.step - step))


@rlkit.loss("breaks_later")
class BreaksLater(Counting):
    def __call__(self, tokens, clip):
        self.calls += 1
        return scaled_ppo(tokens, clip) * (1 / (self.calls != 6))


@rlkit.weighter("flipped")
def flipped(trace):
    return [np.full(len(branch.tokens), -1.0) for branch in trace.branches]


@rlkit.environment("interview")
async def interview(task, chat, *, role: str = "tool", forgets: bool = False):
    """Three turns. If it forgets, the last sees no earlier reply."""
    for turn in range(3):
        await chat.reply()
        if turn < 2:
            chat.add(role, task.answer * 2)
        if forgets and turn == 1:
            chat.messages = [message for message in chat.messages if message["role"] != "assistant"]


@rlkit.environment("tree", forks=True)
async def tree(task, chat):
    await chat.reply()
    chat.add("tool", "ab12")
    forks = [chat.fork(), chat.fork()]
    forks[0].add("user", "3")
    await asyncio.gather(*(each.reply() for each in (chat, *forks)))


@rlkit.environment("flaky")
async def flaky(task, chat):
    await chat.reply()
    if chat.context.rng.random() < 0.4:
        raise ConnectionError("the sandbox is gone")


@rlkit.environment("dawdles")
async def dawdles(task, chat, *, seconds: float | None = None):
    await chat.reply()
    await asyncio.sleep(seconds or random.SystemRandom().expovariate(50))
    chat.add("user", "1")
    await chat.reply()
