"""Whole runs, as a user starts and reads them."""

import contextlib
import copy
import json
import os
import statistics
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import naive
from tests.support.models import tiny
from tests.support.startup import fork_server

ROOT = Path(__file__).resolve().parents[2]
PLUGINS = ROOT / "tests/support/plugins.py"
# Under these, a step depends on every kind of state that a checkpoint holds.
STATEFUL = [
    "task.rewards={drifting:{threads:0}}",
    "algorithm.advantage=running_baseline",
    "algorithm.loss=fading",
    "algorithm.kl.coef=0.3",
    "algorithm.shapers=[]",
]
_TIMED = ("metrics.jsonl", "state.json", "manifest.json")


def cli(*arguments, cwd, env=None, cold=False):
    """A `cold` process imports everything itself, and so shows whatever a library prints as it loads."""
    env = fork_server.cold(env or os.environ) if cold else env
    command = [sys.executable, "-m", "rlkit", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_timings(folder):
    return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines(folder / "metrics.jsonl")]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome(folder):
    """All of a finished run that must not depend on whether it was interrupted. Checkpoints' own state has timings."""
    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False)
    tags = events.Reload().Tags()
    files = {name: data for name, data in contents(folder).items() if not name.startswith(("tensorboard", "config."))}
    return {name: None if name.endswith(_TIMED) else data for name, data in files.items()} | {
        "metrics": without_timings(folder),
        "scalars": {tag: [event.step for event in events.Scalars(tag)] for tag in tags["scalars"]},
        "texts": {tag: [event.step for event in events.Tensors(tag)] for tag in tags["tensors"]},
    }


def differences(one, other):
    return sorted(name for name in one.keys() | other.keys() if one.get(name, 0) != other.get(name, 0))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rollouts(folder, step):
    return lines(folder / f"rollouts/step_{step:06d}.jsonl")


def groups(rows):
    return [list(group) for _, group in groupby(rows, key=lambda row: row["group"])]


def assert_equals_naive_training(
    folder, start, *, rates, aggregator="token_mean", weight_decay=0.0, staleness=0, lora=None, **loss
):
    """Train a plain model on the logged samples, two updates a step, and compare every step and the export.

    `lora` is the adapters' settings.
    """
    model, versions = (tiny.with_adapters(start, lora) if lora else tiny.load(start)), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay)
    metrics = {line["step"]: line for line in lines(folder / "metrics.jsonl")}
    for step, rate in enumerate(rates, 1):
        rows = []
        for group in groups(row for row in rollouts(folder, step) if row["kept"]):
            for logged, advantage in zip(group, naive.advantages([row["reward"] for row in group]), strict=True):
                (branch,) = logged["branches"]
                split = branch["mask"].index(1)
                rows.append(naive.Row(branch["tokens"][:split], branch["tokens"][split:], advantage))
                assert branch["advantages"] == pytest.approx([advantage * sampled for sampled in branch["mask"]])
        versions.append(copy.deepcopy(model))
        sampler = versions[max(0, step - 1 - staleness)]
        olds, sampled = (naive.logprobs(each, rows, loss.get("temperature", 1.0)) for each in (model, sampler))
        for row, old, own in zip(rows, olds, sampled, strict=True):
            row.old, row.weights = old.tolist(), (old - own).exp().clamp(max=2).detach()
        optimizer.param_groups[0]["lr"], norms = rate, []
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            optimizer.zero_grad()
            naive.loss(model, half, aggregator, reference=tiny.load(start), **loss).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
        assert metrics[step]["grad_norm"] == pytest.approx(sum(norms) / 2, rel=2e-3)
        assert metrics[step]["lr"] == pytest.approx(rate)

    initial, exported = tiny.load(start).state_dict(), tiny.load(folder / "model").state_dict()
    for name, weight in (model.merge_and_unload() if lora else model).state_dict().items():
        assert (exported[name] - weight).norm() <= 0.01 * (weight - initial[name]).norm(), name


EXAMPLE_PLUGIN = [
    f"plugins=[{ROOT / 'examples/plugin.py'},{PLUGINS}]",
    "task.rewards=brief",
    "task.rewards.brief.limit=12",
    "algorithm.advantage=above_median",
    "algorithm.advantage.above_median.scale=2",
    "log.tokens=true",
]


def assert_example_plugin_applied(folder):
    rows = rollouts(folder, 1)
    assert all(
        row["scores"] == {"brief": row["answer"] in row["response"] and len(row["response"]) <= 12} for row in rows
    )
    kept = groups(row for row in rows if row["kept"])
    assert kept
    for group in kept:
        middle = statistics.median(row["reward"] for row in group)
        assert [row["branches"][0]["advantages"][-1] for row in group] == [
            2 * (row["reward"] - middle) for row in group
        ]


def working_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


def survivors(processes):
    """A zombie has ended. Whether it is reaped is up to the machine's first process."""

    def alive(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [process.cmdline() for process in left]
