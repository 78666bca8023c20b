from dataclasses import replace

from rlkit.core.stored import revived, stored
from tests.support import build


def test_a_tasks_tools_come_back_and_a_group_stored_without_them_loads():
    trace, tools = build.trace(1.0), ({"type": "function", "function": {"name": "add"}},)
    trace.task = replace(trace.task, tools=tools)
    group = stored([trace])
    assert revived(group)[0].task.tools == tools
    del group["task"]["tools"]
    assert revived(group)[0].task.tools == ()
