"""Advantage estimators. They work in float64, and values that differ only by rounding give exact zeros."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from rlkit.config import registry
from rlkit.config.settings import Amount
from rlkit.core.context import Limits
from rlkit.core.errors import ComponentError
from rlkit.core.trace import Credit, Floats, Group, Trace, is_flat

EPSILON = 1e-6
Discount = Annotated[float, Field(ge=0, le=1)]


def needs_a_group(limits: Limits, *, baseline: bool = True, **_: object) -> None:
    if baseline and limits.steps and limits.group_size < 2:
        raise ValueError("compares the samples of one prompt, so rollout.group_size must be 2 or more.")


@registry.advantage("grpo", scope="batch", check=needs_a_group)
def grpo(
    groups: list[Group], *, scale: Literal["group", "batch", "none"] = "group", epsilon: Amount = EPSILON
) -> list[Floats]:
    """(R - the group's mean) / (s + epsilon), for the deviation s of the group or of the batch, or with no division."""
    rewards = [_rewards(group) for group in groups]
    if scale == "group":
        return [_standardised(own, epsilon) for own in rewards]
    everything = np.concatenate(rewards)
    divisor = 1 if scale == "none" or is_flat(everything) else everything.std(ddof=1) + epsilon
    return [_centred(own) / divisor for own in rewards]


@registry.advantage("rloo", check=needs_a_group)
def rloo(group: Group) -> Floats:
    """R - the mean of the group's other rewards."""
    return _centred(_rewards(group)) * len(group) / max(len(group) - 1, 1)


@registry.advantage("max_rl", nonnegative=True, check=needs_a_group)
def max_rl(group: Group) -> Floats:
    """(R - mean) / mean within the group, for rewards of 0 or more."""
    rewards = _rewards(group)
    if rewards.min() < 0:
        raise ComponentError(
            f"The advantage 'max_rl' needs rewards of 0 or more, and {group[0].task.place or 'a task'} got "
            f"{rewards.min():g}. Change task.rewards or algorithm.shapers."
        )
    return _centred(rewards) / (rewards.mean() or 1)


@registry.advantage("gdpo", scope="batch", rescales=True, check=needs_a_group)
def gdpo(groups: list[Group]) -> Floats:
    """The weighted sum of each reward's z-score in the group, standardised over the batch.

    What shapers add is one more reward, of weight 1. A reward that does not apply to a trace gives it 0.
    """
    sums = []
    for group in groups:
        total, rewards, unshaped = np.zeros(len(group)), _rewards(group), np.zeros(len(group))
        for name, weight in group[0].weights.items():
            scores = np.array([trace.scores[name] for trace in group], dtype=np.float64)
            applies = ~np.isnan(scores)
            total[applies] += weight * _standardised(scores[applies], 0)
            unshaped[applies] += weight * scores[applies]
        total += _standardised(np.where(np.isclose(rewards, unshaped, 1e-9, 1e-12), 0, rewards - unshaped), 0)
        sums.append(np.where(np.abs(total) < 1e-9, 0, total))  # z-scores that cancel
    everything = np.concatenate(sums)  # its mean is 0, as each group's is
    return everything / (everything.std(ddof=1) + EPSILON) if everything.any() else everything


@registry.advantage("reinforce_pp", scope="batch", needs=["kl_penalty"], sequential=True, check=needs_a_group)
def reinforce_pp(groups: list[Group], *, baseline: bool = False, gamma: Discount = 1.0) -> list[list[list[Credit]]]:
    """Each token's return, whitened over the batch's tokens. With `baseline`, R is first centred in its group."""
    finals = [_centred(_rewards(group)) if baseline else _rewards(group) for group in groups]
    returns = {
        trace: _discounted(_token_rewards(trace, final), gamma)
        for group, own in zip(groups, finals, strict=True)
        for trace, final in zip(group, own, strict=True)
    }
    return _whitened_credits(groups, returns, {})


@registry.advantage("gae", scope="batch", needs=["kl_penalty", "values"])
def gae(groups: list[Group], *, gamma: Discount = 1.0, lam: Discount = 1.0) -> list[list[list[Credit]]]:
    """Generalised advantage estimation with a critic, whitened over the batch's tokens.

    Tokens that were not sampled are stepped over. The critic's target is A + V, before whitening.
    """
    advantages: dict[Trace, Floats] = {}
    targets: dict[Trace, Floats] = {}
    for trace in (trace for group in groups for trace in group):
        values = trace.sampled("values").astype(np.float64)
        deltas = _token_rewards(trace, trace.reward) + gamma * np.append(values, 0)[1:] - values
        advantages[trace] = _discounted(deltas, gamma * lam)
        targets[trace] = advantages[trace] + values
    return _whitened_credits(groups, advantages, targets)


def _rewards(group: Group) -> Floats:
    return np.array([trace.reward for trace in group], dtype=np.float64)


def _centred(values: Floats) -> Floats:
    return np.zeros(len(values)) if is_flat(values) else values - values.mean()


def _standardised(values: Floats, epsilon: float = EPSILON) -> Floats:
    return np.zeros(len(values)) if is_flat(values) else (values - values.mean()) / (values.std(ddof=1) + epsilon)


def _token_rewards(trace: Trace, final: float) -> Floats:
    rewards = -trace.sampled("kl_penalty").astype(np.float64)
    rewards[-1:] += final
    return rewards


def _discounted(values: ArrayLike, factor: float) -> Floats:
    """Entry t becomes the sum over k of factor^k * values[t + k]."""
    sums = np.asarray(values).tolist()
    for t in range(len(sums) - 2, -1, -1):
        sums[t] += factor * sums[t + 1]
    return np.array(sums)


def _whitened_credits(
    groups: list[Group], advantages: dict[Trace, Floats], targets: dict[Trace, Floats]
) -> list[list[list[Credit]]]:
    ends = np.cumsum([len(own) for own in advantages.values()])
    whitened = np.split(_standardised(np.concatenate(list(advantages.values()))), ends[:-1])
    credits = {}
    for trace, own in zip(advantages, whitened, strict=True):
        spread = trace.spread(targets[trace]) if targets else [None] * len(trace.branches)
        parts = zip(trace.spread(own), trace.branches, spread, strict=True)
        credits[trace] = [Credit(values, branch.mask, value_targets=target) for values, branch, target in parts]
    return [[credits[trace] for trace in group] for group in groups]


@registry.advantage("preference", pairs=True, replaceable=True)
def preference(pair: Group) -> list[float]:
    """1 for a data set's chosen reply and -1 for its rejected one."""
    return [1.0, -1.0]
