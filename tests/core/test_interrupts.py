import os
import signal
import subprocess
import sys
import time

import pytest

import rlkit
from rlkit.model.generate import draws
from rlkit.model.train.engine import TrainEngine
from rlkit.records.checkpoint.store import CheckpointStore
from rlkit.rollout.evaluation import Evaluator
from tests.support import runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("place", "call", "saved"),
    [((TrainEngine, "step"), 3, 2), ((Evaluator, "run"), 1, 0), ((Evaluator, "run"), 3, 2), ((draws, "draw"), 2, 0)],
    ids=["between two updates", "before training", "in an evaluation", "between two tokens"],
)
def test_a_stopped_run_resumes_to_the_same_end(job, digits, tmp_path, monkeypatch, place, call, saved):
    job = [*job, *runs.STATEFUL, f"task.eval={digits}", "trainer.eval_every=1", "trainer.steps=3"]
    job += ["trainer.keep_checkpoints=1"]
    rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])
    original, calls, handler = getattr(*place), [], signal.getsignal(signal.SIGTERM)

    def signalling(*arguments):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    monkeypatch.setattr(*place, signalling)
    with pytest.raises(KeyboardInterrupt):
        rlkit.train(job)
    assert CheckpointStore(tmp_path / "run").steps() == [saved] * bool(saved)
    assert signal.getsignal(signal.SIGTERM) is handler
    rlkit.train(job)
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []


def started_until(marker, *arguments):
    command = [sys.executable, "-m", "rlkit", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=marker.parent)
    while not list(marker.parent.glob(f"{marker.name}*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_although_a_reward_hangs_and_leaves_no_process(job, tmp_path, number):
    hanging = ["task.rewards={hangs:{step:3,threads:1}}", f"task.rewards.hangs.marker={tmp_path / 'child'}"]
    process = started_until(tmp_path / "child", *job, *hanging, "trainer.steps=9")
    family = runs.working_in(tmp_path)
    commands = [each.cmdline() for each in family]
    process.send_signal(number)
    shown, errors = process.communicate(timeout=120)
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert f"To resume, run the same command with output_dir={tmp_path / 'run'}\n" in shown
    assert CheckpointStore(tmp_path / "run").latest() == (2, {})
    assert ["sleep", "600"] in commands and runs.survivors(family) == []


def test_a_second_ctrl_c_exits_at_once(job, tmp_path):
    process = started_until(
        tmp_path / "in", *job, "algorithm.loss=stalls", f"algorithm.loss.stalls.marker={tmp_path}/in"
    )
    process.send_signal(signal.SIGINT)
    while "Ctrl-C again" not in process.stderr.readline():
        assert process.poll() is None
    with pytest.raises(subprocess.TimeoutExpired):  # it waits for the update
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=120)[1] == "" and process.returncode == 130


def test_a_signal_ends_a_whole_sweep(job, tmp_path, capsys):
    from rlkit.launch.entry import launch

    with pytest.raises(KeyboardInterrupt):
        launch(["-m", *job, "algorithm.shapers={signals:{step:2,number:15}}", "seed=0,1"])
    assert CheckpointStore(tmp_path / "run/0").steps() == [1] and not (tmp_path / "run/1").exists()
    assert capsys.readouterr().out.endswith(f"output_dir={tmp_path / 'run'}\n")
