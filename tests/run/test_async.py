"""Whole runs in which sampling is ahead of training."""

import asyncio
import os
import shutil
import signal
import threading
import time

import pytest

import rlkit
from rlkit.model.generate import draws
from rlkit.model.train.engine import TrainEngine
from rlkit.records.checkpoint.store import CheckpointStore
from rlkit.rewards.scoring import Scorer
from tests.support import runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("staleness", [1, 2])
def test_a_run_equals_naive_training_that_corrects_for_the_stale_sampler(job, toy, tmp_path, staleness):
    overrides = [f"rollout.max_staleness={staleness}", "trainer.steps=5", "trainer.lr=4e-3", "log.tokens=true"]
    metrics = rlkit.train([*job, *overrides]).metrics
    assert [line["rollout/staleness_max"] for line in metrics] == [min(step, staleness) for step in range(5)]
    assert metrics[0]["sampler/logprob_gap"] < 1e-5 and metrics[-1]["sampler/logprob_gap"] > 0.01
    runs.assert_equals_naive_training(tmp_path / "run", toy, rates=[4e-3] * 5, staleness=staleness)


def test_tokens_are_sampled_while_an_update_is_under_way(job, monkeypatch):
    """The first update waits for a token, and the second step's tokens wait for that update."""
    updating, sampled, step, draw = threading.Event(), threading.Event(), TrainEngine.step, draws.draw

    def waiting_step(*arguments):
        updating.set()
        assert sampled.wait(60)
        return step(*arguments)

    def noting_draw(*arguments):
        if updating.is_set():
            sampled.set()
        return draw(*arguments)

    monkeypatch.setattr(TrainEngine, "step", waiting_step)
    monkeypatch.setattr(draws, "draw", noting_draw)
    rlkit.train([*job, "rollout.max_staleness=1", "task.environment={dawdles:{seconds:0.2}}"])
    assert sampled.is_set()


def at_call(monkeypatch, number, action):
    step, calls = TrainEngine.step, []

    def counting(*arguments):
        calls.append(1)
        if len(calls) == number:
            action()
        return step(*arguments)

    monkeypatch.setattr(TrainEngine, "step", counting)


def test_a_checkpoint_holds_what_was_sampled_ahead_so_a_crash_changes_nothing(job, digits, tmp_path, monkeypatch):
    job = [*job, *runs.STATEFUL, "rollout.max_staleness=2", "trainer.steps=6", "algorithm.replay.capacity=4"]
    job += [f"task.eval={digits}", "trainer.eval_every=2", "trainer.keep_checkpoints=1", "trainer.save_every=3"]
    rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])
    at_call(monkeypatch, 9, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rlkit.train(job)
    assert CheckpointStore(tmp_path / "run").steps() == [3]
    shutil.copytree(tmp_path / "run", tmp_path / "changed")
    rlkit.train(job)
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []

    rlkit.train([*job, f"output_dir={tmp_path / 'changed'}", "rollout.max_staleness=0", "resume.allow_changes=true"])
    least = 6 * 2 * 4  # refills differ, and the order of the prompts does not
    assert asked(tmp_path / "changed", 6)[:least] == asked(tmp_path / "whole", 6)[:least]
    assert runs.lines(tmp_path / "changed/metrics.jsonl")[4]["rollout/staleness_max"] == 0


def asked(folder, steps):
    return [row["prompt"] for step in range(1, steps + 1) for row in runs.rollouts(folder, step)]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_signal_neither_waits_for_a_rollout_ahead_nor_keeps_scores_that_it_may_have_spoilt(
    job, tmp_path, monkeypatch, hangs
):
    job = [*job, "rollout.max_staleness=1", "trainer.steps=3", "algorithm=grpo"]
    rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])
    score, signalled = Scorer.score_group, threading.Event()

    async def spoilt(scorer, group, early, context):
        await score(scorer, group, early, context)
        if context.step == 2:
            await asyncio.to_thread(signalled.wait, 60)
            await asyncio.sleep(600 * hangs)
            group[0].reward = -100.0

    def stop():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        signalled.set()
        time.sleep(0.2)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scorer, "score_group", spoilt)
        at_call(patch, 1, stop)
        rlkit.train(job)
    assert CheckpointStore(tmp_path / "run").steps() == [1]
    rlkit.train(job)
    assert asked(tmp_path / "run", 3) == asked(tmp_path / "whole", 3)
    assert min(row["reward"] for row in runs.rollouts(tmp_path / "run", 2)) >= 0


def test_episodes_that_pause_for_updates_stay_within_the_bound_under_random_delays(job, digits):
    overrides = ["rollout.max_staleness=2", "rollout.pause_for_updates=true", "task.environment=dawdles"]
    overrides += ["trainer.steps=8", f"task.eval={digits}", "trainer.eval_every=4", "rollout.max_response_tokens=30"]
    _, *metrics = rlkit.train([*job, *overrides]).metrics
    assert [line["rollout/staleness_max"] for line in metrics] == [0, 1, *[2] * 6]
    assert all(line["grad_norm"] > 0 and line["episode/turns_mean"] > 1 for line in metrics)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.pause_for_updates=true"], "Set rollout.max_staleness=1"),
        (["rollout.max_staleness=1", "cluster=ray_colocated"], "Use cluster=ray_split"),
    ],
)
def test_what_cannot_overlap_is_refused(job, overrides, message):
    with pytest.raises(rlkit.ConfigError, match=message):
        rlkit.train([*job, *overrides])


def test_the_use_of_the_hardware_is_logged(job):
    (line,) = rlkit.train([*job, "trainer.steps=1", "cluster.peak_tflops=1e-3", "log.tokens=true"]).metrics
    phases = sum(line[f"time/{phase}"] for phase in ("rollout", "credit", "update", "drain", "publish"))
    assert phases == pytest.approx(line["time/step"]) and line["time/mfu"] > 0
    idle = line["time/sampler_idle_fraction"], line["time/learner_idle_fraction"]
    assert all(0 < share < 1 for share in idle) and sum(idle) >= 1  # the two never work at once
