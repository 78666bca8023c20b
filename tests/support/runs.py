"""Whole runs, as a user starts and reads them."""

import json
import statistics
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
import torch

from tests.support import naive, tiny

ROOT = Path(__file__).resolve().parents[2]
PLUGINS = ROOT / "tests/support/plugins.py"


def cli(*arguments, cwd, env=None):
    command = [sys.executable, "-m", "rlkit", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rollouts(folder, step):
    return lines(folder / f"rollouts/step_{step:06d}.jsonl")


def groups(rows):
    return [list(group) for _, group in groupby(rows, key=lambda row: row["group"])]


def assert_equals_naive_training(folder, start, *, rates, aggregator="token_mean", weight_decay=0.0, **loss):
    """Train a plain model on the logged samples, two updates a step, and compare every step and the export."""
    model = tiny.load(start)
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
        for row, old in zip(rows, naive.logprobs(model, rows, loss.get("temperature", 1.0)), strict=True):
            row.old = old.tolist()
        optimizer.param_groups[0]["lr"], norms = rate, []
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            optimizer.zero_grad()
            naive.loss(model, half, aggregator, reference=tiny.load(start), **loss).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
        assert metrics[step]["grad_norm"] == pytest.approx(sum(norms) / 2, rel=2e-3)
        assert metrics[step]["lr"] == pytest.approx(rate)

    initial, exported = tiny.load(start).state_dict(), tiny.load(folder / "model").state_dict()
    for name, weight in model.state_dict().items():
        assert (exported[name] - weight).norm() < 0.01 * (weight - initial[name]).norm(), name


EXAMPLE_PLUGIN = [
    f"plugins=[{ROOT / 'examples/plugin.py'},{PLUGINS}]",
    "task.rewards=brief",
    "task.rewards.brief.limit=6",
    "algorithm.advantage=above_median",
    "algorithm.advantage.above_median.scale=2",
    "log.tokens=true",
]


def assert_example_plugin_applied(folder):
    rows = rollouts(folder, 1)
    assert all(
        row["scores"] == {"brief": row["answer"] in row["response"] and len(row["response"]) <= 6} for row in rows
    )
    kept = groups(row for row in rows if row["kept"])
    assert kept
    for group in kept:
        middle = statistics.median(row["reward"] for row in group)
        assert [row["branches"][0]["advantages"][-1] for row in group] == [
            2 * (row["reward"] - middle) for row in group
        ]
