import asyncio
import threading

import pytest

from rlkit.core.batching import all_of, cancel_all, others_turn
from rlkit.envs.tools import event_loop
from rlkit.rewards.threads import outcome_within
from tests.support import build


def test_a_failure_cancels_the_other_calls_and_waits_for_them_even_after_a_task_group_has_failed():
    cleared = []

    async def fails():
        await others_turn()
        raise ValueError

    async def lingers():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.sleep(None))
        except* TypeError:
            pass
        try:
            await asyncio.sleep(600)
        finally:
            await others_turn()
            cleared.append(True)

    with pytest.raises(ValueError):
        build.wait(asyncio.wait_for(all_of([lingers(), fails()]), 30))
    assert cleared


def test_cancelling_the_wait_for_an_async_tool_cancels_the_tool():
    started, ended = threading.Event(), threading.Event()

    async def tool():
        try:
            started.set()
            await asyncio.sleep(600)
        finally:
            ended.set()

    async def aborted():
        waiting = asyncio.create_task(
            outcome_within(600, asyncio.run_coroutine_threadsafe(tool(), event_loop("tests")))
        )
        await asyncio.to_thread(started.wait, 30)
        await cancel_all([waiting])

    build.wait(aborted())
    assert ended.wait(30)
