"""From an estimator's answers to the credit of every token."""

from typing import Any

import numpy as np

from rlkit.algorithm import outputs
from rlkit.config.components import Component
from rlkit.core.batching import all_of
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Branch, Credit, Group, Trace

Credits = dict[Trace, list[Credit]]  # one for each branch, with the traces in the batch's order


async def estimate(estimator: Component, groups: list[Group], context: Context) -> Credits:
    """Call the estimator on each trace, on each group or on the whole batch, as its scope says."""
    traces = [trace for group in groups for trace in group]
    if not traces:
        return {}
    if estimator.traits.scope == "rollout":
        answers = await all_of(estimator.run(trace, context) for trace in traces)
    elif estimator.traits.scope == "group":
        by_group = await all_of(estimator.run(group, context) for group in groups)
        answers = _flatten(estimator, by_group, groups)
    else:
        result = await estimator.run(groups, context)
        by_group, parts = (result, groups) if _is_by_group(result, groups) else ([result], [traces])
        answers = _flatten(estimator, by_group, parts)
    credits = {trace: _credits(estimator, trace, answer) for trace, answer in zip(traces, answers, strict=True)}
    if "values" in estimator.traits.needs and any(c.value_targets is None for own in credits.values() for c in own):
        raise ConfigError(f"The advantage '{estimator.name}' needs values, so each Credit must have value_targets.")
    return credits


def _is_by_group(result: Any, groups: list[Group]) -> bool:
    """A batch estimator may answer with a list for each group, or with one flat list of numbers or Credits."""
    rows = list | tuple | np.ndarray
    return (
        isinstance(result, rows)
        and len(result) == len(groups)
        and all(isinstance(part, rows) and len(part) == len(group) for part, group in zip(result, groups, strict=True))
    )


def _flatten(estimator: Component, by_group: list[Any], groups: list[Group]) -> list[Any]:
    pairs = zip(by_group, groups, strict=True)
    return [answer for part, group in pairs for answer in outputs.items(estimator, part, len(group), "trace")]


def _credits(estimator: Component, trace: Trace, answer: Any) -> list[Credit]:
    answer = [answer] if isinstance(answer, Credit) else answer
    if isinstance(answer, list | tuple):
        given = outputs.items(estimator, answer, len(trace.branches), "branch")
        return [_checked(estimator, credit, branch) for credit, branch in zip(given, trace.branches, strict=True)]
    (value,) = outputs.numbers(estimator, [answer], 1, "trace")
    if estimator.traits.loss == "ce":
        return [Credit(np.zeros(len(b.mask)), np.zeros_like(b.mask), value * b.mask) for b in trace.branches]
    return [Credit(np.where(branch.mask, value, 0.0), branch.mask) for branch in trace.branches]


def _checked(estimator: Component, credit: Any, branch: Branch) -> Credit:
    def per_token(values: Any) -> Any:
        return outputs.numbers(estimator, values, len(branch.tokens), "token of the branch")

    def refuse(reason: str) -> ConfigError:
        return ConfigError(f"The advantage '{estimator.name}' {reason}.")

    if not isinstance(credit, Credit):
        raise refuse(f"must return a number for a trace, or a Credit for each of its branches, not {credit!r:.100}")
    mask = per_token(credit.mask) != 0
    ce_weights = None if credit.ce_weights is None else per_token(credit.ce_weights)
    if (mask & ~branch.mask).any():
        raise refuse("put tokens that were not sampled into a Credit's mask; only ce_weights may cover those")
    if ce_weights is not None and ce_weights[0]:
        raise refuse("gave a ce_weight to a branch's first token, which nothing predicts")
    if credit.value_targets is not None and "values" not in estimator.traits.needs:
        raise refuse('returned value_targets, which are for a critic. Register it with needs=["values"] to have one')
    targets = None if credit.value_targets is None else per_token(credit.value_targets)
    return Credit(np.where(mask, per_token(credit.advantages), 0.0), mask, ce_weights, targets)
