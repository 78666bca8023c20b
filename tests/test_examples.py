"""The files of `examples/` run as their docstrings say."""

import ast
import shlex
from collections import Counter

import numpy as np
import pytest

import rlkit
from rlkit.config import registry
from rlkit.launch.entry import launch
from tests.support import build, runs
from tests.support.distilling import logprobs
from tests.support.models import tiny


def run(name, job, monkeypatch, *more, teacher=""):
    monkeypatch.chdir(runs.ROOT)
    source = (runs.ROOT / "examples" / name).read_text()
    assert len(source.splitlines()) < 40
    command = ast.get_docstring(ast.parse(source)).splitlines()[-1].replace("PATH", str(teacher))
    rlkit.train([*job, *shlex.split(command)[3:], "trainer.steps=1", "log.tokens=true", *more])


def test_the_guessing_game(job, tmp_path, monkeypatch):
    run("guessing_game.py", job, monkeypatch, "rollout.max_response_tokens=30", "rollout.group_size=32")
    rows = runs.rollouts(tmp_path / "run", 1)
    paid = [row for row in rows if row["scores"]["found_it"]]
    assert {len(row.get("messages", "..")) / 2 * row["scores"]["found_it"] for row in paid} == {1}
    assert {"Lower.", "Give a number."} <= {message["content"] for row in rows for message in row.get("messages", [])}


def test_the_teacher_gate(job, teacher, tmp_path, monkeypatch):
    run("teacher_gate.py", job, monkeypatch, "task.rewards=length", "algorithm.filters=[]", teacher=teacher)
    for group in runs.groups(runs.rollouts(tmp_path / "run", 1)):
        for row in group:
            (branch,), advantage = row["branches"], row["reward"] - np.mean([each["reward"] for each in group])
            blame = 1 - np.exp(logprobs(tiny.load(teacher), branch["tokens"])) * (advantage < 0)
            assert branch["advantages"] == pytest.approx(advantage * blame * branch["mask"], abs=1e-5)


@pytest.mark.slow
def test_banking77_from_the_public_files(llama, public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(runs.ROOT)
    command = ast.get_docstring(ast.parse((runs.ROOT / "examples/banking77.py").read_text())).splitlines()[-1]
    small = [f"model.path={llama}", f"output_dir={tmp_path}", "trainer.steps=0", "cluster.device=cpu"]
    assert launch([*shlex.split(command.replace("PATH", str(public_data / "banking77")))[3:], *small]) == 0
    rows = runs.lines(tmp_path / "eval/step_000000.jsonl")
    assert sorted(Counter(row["answer"] for row in rows).values()) == [40] * 6
    assert all(row["answer"] in row["prompt"] for row in rows)
    intent = registry.reward.entries["intent"].source
    replies = {"Pin": 1, 'It is "pin".': 1, "pin or lost": 0, "pinned": 0}
    assert {reply: intent(build.trace(text=reply, answer="pin")) for reply in replies} == replies
