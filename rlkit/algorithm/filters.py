"""Filters: which groups, or which of their traces, take part in a step. `Algorithm.shape_and_filter` applies them."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from rlkit.config import registry
from rlkit.config.settings import Amount, Size
from rlkit.core.context import Context, Limits
from rlkit.core.trace import Group, is_flat

Probability = Annotated[float, Field(gt=0, lt=1)]


def _needs_a_group(limits: Limits) -> None:
    if limits.steps and limits.group_size < 2:
        raise ValueError("would drop every group of one. Raise rollout.group_size, or set algorithm.filters=[].")


@registry.filter("dynamic_sampling", check=_needs_a_group)
def dynamic_sampling(group: Group) -> bool:
    """Keep a group only if its correctness scores differ (DAPO, arXiv 2503.14476).

    It reads the unshaped scores: on shaped rewards, a length penalty would let all-wrong groups through. Where
    nothing says what is correct, it reads the weighted sum of the scores.
    """
    correctness = [trace.correctness for trace in group if trace.correctness is not None]
    sums = [sum(trace.weights.get(name, 1) * (score or 0) for name, score in trace.scores.items()) for trace in group]
    return not is_flat(correctness or sums)


@registry.filter("zero_advantage", check=_needs_a_group)
def zero_advantage(group: Group) -> bool:
    """Keep a group only if its shaped rewards differ: otherwise an estimator with a group baseline gives it zeros."""
    return not is_flat([trace.reward for trace in group])


def _run_fits(limits: Limits, *, tokens: int | None, **_: object) -> None:
    if tokens and tokens > limits.max_response_tokens:
        raise ValueError(f"tokens is above rollout.max_response_tokens ({limits.max_response_tokens}). Lower it.")


@registry.filter("repetition", reads_logprobs=True, check=_run_fits)
def repetition(
    group: Group, context: Context, *, tokens: Size | None = None, probability: Probability = 0.99
) -> list[bool]:
    """Drop a trace with `tokens` in a row (500, or the length limit if that is less) each above this probability."""
    tokens = tokens or min(500, context.limits.max_response_tokens)
    doubts = (np.flatnonzero(np.r_[True, trace.sampled() <= math.log(probability), True]) for trace in group)
    return [bool(np.diff(places).max() - 1 < tokens) for places in doubts]


@registry.filter("gibberish", reads_logprobs=True)
def gibberish(
    group: Group, context: Context, *, margin: Amount = 2.0, share: Annotated[float, Field(ge=0, lt=1)] = 0.05
) -> list[bool]:
    """Drop a trace in which more than `share` of the tokens are `margin` nats less likely than under a uniform draw."""
    assert context.limits.vocabulary
    floor = -math.log(context.limits.vocabulary) - margin
    return [bool((trace.sampled() < floor).sum() <= share * trace.length) for trace in group]


@registry.filter("failed_episodes")
def failed_episodes(group: Group) -> list[bool]:
    """Drop a trace that ended in an error."""
    return [trace.stop != "error" for trace in group]
