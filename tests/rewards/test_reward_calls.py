"""How rewards are called: their limits, their overlap, and which of them says what is correct."""

import _signal
import asyncio
import signal
import sys
import threading
import time

import pytest

import rlkit
from rlkit.algorithm.filters import dynamic_sampling
from rlkit.core.batching import cancel_all
from rlkit.rewards.scoring import Scorer
from tests.support import build, runs

SEEN = {}


@rlkit.reward("misbehaves")
def misbehaves(trace, *, how: str):
    SEEN["calls"] = SEEN.get("calls", 0) + 1
    if how == "hangs":
        try:
            threading.Event().wait(60)
        except Exception:
            return 1
    return sys.exit(0) if how == "exits" else {"huge": 10**400, "vast": 10**5000, "large": 1e200}[how]


@rlkit.reward("misbehaves_async")
async def misbehaves_async(trace, *, how: str):
    if how == "exits":
        sys.exit(0)
    return await asyncio.sleep(60) if how == "hangs" else time.sleep(60)


@rlkit.reward("own_timeout")
def own_timeout(trace, *, timeout: float):
    time.sleep(0.05)
    return timeout


def enter():
    SEEN["now"] = SEEN.get("now", 0) + 1
    SEEN["most"] = max(SEEN.get("most", 0), SEEN["now"])


@rlkit.reward("waits")
def waits(trace, *, seconds: float):
    enter()
    time.sleep(seconds)
    SEEN["now"] -= 1
    return 1


@rlkit.reward("waits_async")
async def waits_async(trace):
    enter()
    await asyncio.sleep(0.5)
    SEEN["now"] -= 1
    return 1


@rlkit.reward("sets_a_signal")
def sets_a_signal(trace):
    SEEN["other has ended"].wait(30)
    try:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    except ValueError:
        return 0
    return 1


@rlkit.reward("of_source")
def of_source(trace, *, source: str):
    return float(trace.response == "right") if trace.task.answer == source else None


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


def scorer(*overrides):
    return Scorer(build.settings(*overrides).task, build.LIMITS, print)


def score(count, *overrides):
    traces = [build.trace(None) for _ in range(count)]
    build.wait(build.scored(scorer(*overrides), traces))
    return traces


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("misbehaves:{how:exits}", "raised SystemExit"),
        ("misbehaves:{how:exits,threads:0}", "raised SystemExit"),
        ("misbehaves_async:{how:exits}", "raised SystemExit"),
        ("misbehaves:{how:huge}", "must return a number from -1e"),
        ("misbehaves:{how:vast}", "must return a number from -1e"),
        ("misbehaves:{how:large}", "must return a number from -1e"),
        (
            "misbehaves:{how:hangs,timeout:0.2}",
            "took more than 0.2 seconds, the limit in task.rewards.misbehaves.timeout",
        ),
        ("misbehaves:{how:hangs,timeout:0.2,threads:0}", "took more than 0.2 seconds"),
        ("misbehaves_async:{how:hangs,timeout:0.2}", "took more than 0.2 seconds"),
        ("misbehaves_async:{how:blocks,timeout:0.2}", "took more than 0.2 seconds"),
    ],
)
def test_an_exit_a_hang_and_a_huge_score_are_the_rewards_errors(entry, message):
    with pytest.raises(rlkit.RunError, match=f"the reward 'misbehaves.*' {message}"):
        score(2, f"task.rewards={{{entry}}}")
    assert not any(trace.scored for trace in score(2, f"task.rewards={{{entry}}}", "task.on_reward_error=count"))
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_every_reward_has_a_time_limit_and_its_own_parameter_of_that_name_stays_its_own():
    assert scorer("task.rewards=math").rewards[0].timeout == 600
    assert score(1, "task.rewards={own_timeout:{timeout:0.001}}")[0].reward == 0.001


def test_after_an_error_that_ends_the_run_no_more_calls_are_made():
    with pytest.raises(rlkit.RunError):
        score(50, "task.rewards={misbehaves:{how:hangs,timeout:0.1,threads:2}}")
    assert SEEN["calls"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("body", ["sys.exit(0)", "time.sleep(600)"])
def test_a_run_whose_reward_exits_or_hangs_fails_and_keeps_its_work(job, tmp_path, body):
    source = f"import sys, time\ndef f(trace, context):\n    return {body} if context.step == 2 else trace.length\n"
    (tmp_path / "r.py").write_text(source)
    done = runs.cli(*job, "task.rewards={f:{function:r.py:f,timeout:2}}", "algorithm=grpo", cwd=tmp_path)
    assert done.returncode == 1 and "the reward 'f'" in done.stdout + done.stderr
    assert (tmp_path / "run/checkpoints/step_1").is_dir()


@pytest.mark.parametrize("seconds", [0.02, 0.04, 0.06])
def test_calls_that_wait_overlap_however_short_the_wait(seconds):
    score(64, f"task.rewards={{waits:{{seconds:{seconds},threads:4}}}}")
    assert 1 < SEEN["most"] <= 4


@pytest.mark.parametrize(("entry", "most"), [("{}", 64), ("{threads:50}", 50)])
def test_async_calls_have_a_cap(entry, most):
    score(100, f"task.rewards={{waits_async:{entry}}}")
    assert SEEN["most"] == most


def test_the_thread_of_an_aborted_call_keeps_its_place_until_it_ends():
    one_at_a_time = scorer("task.rewards={waits:{seconds:0.3,threads:1}}")

    async def aborted_and_another():
        first = asyncio.create_task(build.scored(one_at_a_time, [build.trace(None)]))
        while not SEEN:
            await asyncio.sleep(0.001)
        await cancel_all([first])
        await build.scored(one_at_a_time, [build.trace(None)])

    build.wait(aborted_and_another())
    assert SEEN == {"now": 0, "most": 1}


def test_a_scorer_that_ends_does_not_stop_another_from_noticing_a_signal():
    SEEN["other has ended"], original, trace = threading.Event(), _signal.signal, build.trace(None)

    async def first():
        await build.scored(scorer("task.rewards={waits:{seconds:0.1}}"), [build.trace(None)])
        SEEN["other has ended"].set()

    async def both():
        await asyncio.gather(first(), build.scored(scorer("task.rewards=sets_a_signal"), [trace]))

    build.wait(both())
    assert trace.reward == 1 and _signal.signal is original


@pytest.mark.parametrize(("overrides", "correctness"), [([], [1, 0]), (["task.correct=a"], [None, None])])
def test_two_sources_with_a_reward_each_both_train(overrides, correctness):
    own = [f"task.rewards.{name}={{function:{__name__}:of_source,source:{name}}}" for name in "ab"]
    groups = [[build.trace(None, text=text, answer=name) for text in ("right", "wrong")] for name in "ab"]
    both = scorer("task.rewards=[]", own[0], "task.rewards.length={}", own[1], *overrides)
    for group in groups:
        build.wait(build.scored(both, group))
    assert [[trace.correctness for trace in group] for group in groups] == [[1, 0], correctness]
    assert all(map(dynamic_sampling, groups))
