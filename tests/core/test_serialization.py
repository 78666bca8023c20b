from dataclasses import replace

from rlkit.core.serialization import deserialize_group, serialize_group
from tests.support import build


def test_a_tasks_tools_come_back_and_a_group_stored_without_them_loads():
    trace, tools = build.trace(1.0), ({"type": "function", "function": {"name": "add"}},)
    trace.task = replace(trace.task, tools=tools)
    group = serialize_group([trace])
    assert deserialize_group(group)[0].task.tools == tools
    del group["task"]["tools"]
    assert deserialize_group(group)[0].task.tools == ()
