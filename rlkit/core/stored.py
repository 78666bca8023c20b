"""Groups as plain data, so that a checkpoint holds exactly what an unbroken run does."""

import json
from typing import Any

from rlkit.core.trace import Branch, Group, Task, Trace

Stored = dict[str, Any]
_TRACE = (
    "prompt",
    "messages",
    "response",
    "stop",
    "actor",
    "scores",
    "correctness",
    "reward",
    "weights",
    "info",
    "turns",
    "forked_tokens",
)
_BRANCH = ("tokens", "mask", "roles", "logprobs", "observed")


def stored(group: Group) -> Stored:
    traces = [
        {
            "fields": {name: _plain(getattr(trace, name)) for name in _TRACE},
            "branches": [{name: getattr(branch, name) for name in _BRANCH} for branch in trace.branches],
        }
        for trace in group
    ]
    return {"task": _plain(vars(group[0].task)), "traces": traces}


def revived(group: Stored, **fields: Any) -> Group:
    task = Task(**group["task"] | {"options": tuple(group["task"]["options"])})
    return [
        Trace(task, **_plain(own["fields"]), branches=[Branch(**arrays) for arrays in own["branches"]], **fields)
        for own in group["traces"]
    ]


def _plain(value: Any) -> Any:
    """A copy, in which what JSON lacks (a date in a data file, say) has become text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))
