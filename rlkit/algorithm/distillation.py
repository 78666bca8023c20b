"""Estimators that learn from another model, or from the environment's own text."""

import numpy as np

from rlkit.algorithm.advantages import grpo, needs_a_group
from rlkit.config import registry
from rlkit.config.settings import Amount
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Credit, Floats, Group, Role, Task, Trace, log_ratios


@registry.advantage("sft", scope="rollout", loss="ce")
def sft(trace: Trace) -> float:
    """Cross-entropy, of weight 1, on the tokens that the actor sampled."""
    return 1.0


def _has_a_baseline(limits: Limits, *, rl: float, **_: object) -> None:
    needs_a_group(limits, baseline=rl > 0)


@registry.advantage("echo", observes=True, check=_has_a_baseline)
def echo(
    group: Group, *, rl: Amount = 1.0, tool: Amount = 0.1, user: Amount = 0.0, system: Amount = 0.0
) -> list[list[Credit]]:
    """`rl` x GRPO on the actions, and cross-entropy on what the environment wrote, with a weight for each role."""
    weights = np.zeros(len(Role))
    weights[[Role.TOOL, Role.USER, Role.SYSTEM]] = tool, user, system
    return [
        [Credit(rl * advantage * b.mask, b.mask & (rl > 0), weights[b.roles] * b.observed) for b in trace.branches]
        for trace, advantage in zip(group, grpo([group])[0], strict=True)
    ]


@registry.advantage("opd", scope="rollout", model="teacher", distils=True)
async def opd(trace: Trace, context: Context, *, teacher: str = "teacher") -> list[Credit]:
    """The teacher's log-prob of each sampled token, less the sampler's."""
    return _towards(await trace.models[teacher].logprobs(trace), trace, context)


def _demonstration(task: Task, column: str) -> str:
    return str({**task.row, **task.info}.get(column) or "").strip()


def _undemonstrated(task: Task, *, column: str, **_: object) -> str | None:
    if _demonstration(task, column):
        return None
    return f"has no demonstration in a column '{column}'. Name the column with algorithm.advantage.opsd.column"


@registry.advantage("opsd", scope="rollout", model="teacher", distils=True, task=_undemonstrated)
async def opsd(
    trace: Trace,
    context: Context,
    *,
    teacher: str = "policy",
    column: str = "demonstration",
    lead: str = "This is an example of a good answer:",
    request: str = "Now give your own answer.",
) -> list[Credit]:
    """`opd` with the policy for a teacher, which is shown the task's demonstration after the question."""
    if problem := _undemonstrated(trace.task, column=column):
        raise ConfigError(f"{trace.task.place} {problem}.")
    *earlier, last = trace.task.messages
    hinted = f"{last['content']}\n\n{lead}\n{_demonstration(trace.task, column)}\n\n{request}"
    return _towards(await trace.models[teacher].logprobs(trace, [*earlier, last | {"content": hinted}]), trace, context)


def _towards(teachers: list[Floats], trace: Trace, context: Context) -> list[Credit]:
    gaps = [log_ratios(theirs, branch.logprobs) for theirs, branch in zip(teachers, trace.branches, strict=True)]
    context.log("teacher/kl", -sum(own.sum() for own in gaps) / max(trace.length, 1))
    return [Credit(own, branch.mask) for own, branch in zip(gaps, trace.branches, strict=True)]
