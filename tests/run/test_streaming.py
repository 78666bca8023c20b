"""Whole runs in which groups are scored, dropped and replaced one by one."""

import asyncio
import random
import shutil

import pytest

import rlkit
from rlkit.model.generate import draws
from tests.support import runs

pytestmark = pytest.mark.slow


@rlkit.reward("half_solved")
async def half_solved(trace, context, *, seconds: float = 0.0):
    """Even rows are always right. It takes any time, so groups end in any order."""
    await asyncio.sleep(random.SystemRandom().uniform(0, seconds))
    return 1.0 if trace.task.info["row"] % 2 == 0 else context.rng.random()


@pytest.fixture
def half(job, tmp_path):
    rows = [{"prompt": a + b, "answer": "1", "row": 4 * int(a) + int(b)} for a in "1234" for b in "1234"]
    data = runs.write_lines(tmp_path / "rows.jsonl", rows)
    return [*job, f"task.train={data}", "task.rewards=half_solved", "trainer.prompts_per_step=3", "trainer.steps=6"]


def test_on_a_cpu_a_rewards_delays_change_no_bit_and_neither_does_a_resume(half, tmp_path):
    rlkit.train([*half, f"output_dir={tmp_path / 'instant'}"])
    delayed = [*half, "task.rewards.half_solved.seconds=0.15"]
    rlkit.train([*delayed, "trainer.steps=4"])
    rlkit.train(delayed)
    found, expected = (tmp_path / name for name in ("run", "instant"))
    assert runs.without_timings(found) == runs.without_timings(expected)
    for part in ("model", "rollouts"):
        assert runs.contents(found / part) == runs.contents(expected / part)


def test_solved_prompts_are_drawn_less_often_under_dapo_and_come_back(half, tmp_path):
    def solved_share(*overrides):
        metrics = rlkit.train([*half, "trainer.steps=14", *overrides]).metrics
        later = [row for step in range(5, 15) for row in runs.rollouts(tmp_path / "run", step)]
        shutil.rmtree(tmp_path / "run")
        return sum(not row["kept"] for row in later) / len(later), metrics

    share, metrics = solved_share()
    assert 0.05 < share < 0.25 and sum(line["rollout/solved_prompts"] for line in metrics) > 20
    share, metrics = solved_share("task.skip_solved=false")
    assert 0.4 < share < 0.6 and "rollout/solved_prompts" not in metrics[0]


def test_every_sampled_token_is_counted_as_used_dropped_or_surplus(half, tmp_path, monkeypatch, capsys):
    record, drawn = draws.record, []

    def counting(replies, *arguments):
        drawn.append(sum(not reply.finished for reply in replies))
        record(replies, *arguments)

    monkeypatch.setattr(draws, "record", counting)
    metrics = rlkit.train(
        [*half, "task.skip_solved=false", "rollout.max_response_tokens=40", "log.tokens=true"]
    ).metrics
    assert sum(line["rollout/sampled_tokens"] + line["time/surplus_tokens"] for line in metrics) == sum(drawn)
    assert any(line["time/surplus_tokens"] for line in metrics)
    for line in metrics:
        dropped = [row for row in runs.rollouts(tmp_path / "run", line["step"]) if not row["kept"]]
        assert line["rollout/dropped_tokens"] == sum(sum(row["branches"][0]["mask"]) for row in dropped)
        assert 0 < line["time/engine_busy_fraction"] < 1 - line["time/sampler_idle_fraction"]
    assert "bottleneck" in capsys.readouterr().out
