"""Weighters: a factor on the credit of each token, and how it is applied."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rlkit.algorithm import outputs
from rlkit.algorithm.credit import Credits
from rlkit.config import registry
from rlkit.config.components import Component
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Credit, Floats, Trace


@registry.weighter("overlong_filter", masks=True)
def overlong_filter(trace: Trace) -> list[Floats]:
    """No loss on a trace that was cut off at the length limit. Its reward still counts in its group's baseline."""
    return [np.full(len(branch.tokens), float(trace.stop != "length")) for branch in trace.branches]


@registry.weighter("top_entropy", scope="batch", needs=["entropy"])
def top_entropy(traces: list[Trace], *, fraction: Annotated[float, Field(gt=0, le=1)] = 0.2) -> list[list[Floats]]:
    """Keep the advantage of this fraction of the batch's tokens, those of highest entropy. Counts do not change."""
    least = np.quantile(np.concatenate([trace.sampled("entropy") for trace in traces]), 1 - fraction)
    return [trace.spread(trace.sampled("entropy") >= least) for trace in traces]


@registry.weighter("entropy", needs=["entropy"], source=True)
def entropy(trace: Trace) -> list[Floats]:
    """Weigh each token by the policy's entropy there."""
    return [branch.measured["entropy"].clip(min=0) for branch in trace.branches]


async def reweigh(weighter: Component, credits: Credits, context: Context) -> Credits:
    """Apply a weighter to the traces that still have a token to train on."""
    live = [trace for trace, own in credits.items() if any(c.mask.any() or c.ce_weights is not None for c in own)]
    if weighter.traits.scope == "batch" and live:
        answers = outputs.items(weighter, await weighter.run(live, context), len(live), "trace")
    else:
        answers = [await weighter.run(trace, context) for trace in live]
    weighed, applied = dict(credits), [np.zeros(0)]
    for trace, answer in zip(live, answers, strict=True):
        own = credits[trace]
        pairs = list(zip(own, _factors(weighter, own, answer), strict=True))
        weighed[trace] = [_scaled(credit, factors, weighter.traits.masks) for credit, factors in pairs]
        applied += [factors[credit.mask] for credit, factors in pairs]
    if len(everything := np.concatenate(applied)):
        figures = {"mean": everything.mean(), "max": everything.max(), "masked_fraction": (everything == 0).mean()}
        for name, figure in figures.items():
            context.log(f"weighter/{weighter.name}/{name}", figure)
    return weighed


def token_weights(
    raw: Floats,
    advantages: Floats,
    *,
    sigma: float,
    quantile: float,
    negative_scale: float,
    bounds: tuple[float, float] = (0, math.inf),
) -> Floats:
    """A source's weights for a trace's trained tokens: smooth, cap, bring to a mean of 1, bound, scale where A < 0."""
    if sigma:
        radius = math.ceil(3 * sigma)
        kernel = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2) / 2)
        raw = np.convolve(np.pad(raw, radius, mode="edge"), kernel / kernel.sum(), mode="valid")
    capped = np.minimum(raw, np.quantile(raw, quantile))
    weights = (capped / capped.mean()).clip(*bounds) if capped.any() else np.ones(len(raw))
    return np.where(advantages < 0, negative_scale * weights, weights)


def _factors(weighter: Component, credits: list[Credit], answer: Any) -> Sequence[Floats]:
    by_branch = zip(credits, outputs.items(weighter, answer, len(credits), "branch"), strict=True)
    factors = [outputs.numbers(weighter, own, len(credit.mask), "token of the branch") for credit, own in by_branch]
    if not weighter.traits.source:
        return factors
    raw, mask = np.concatenate(factors), np.concatenate([credit.mask for credit in credits])
    if (raw[mask] < 0).any():
        raise ConfigError(f"The weighter '{weighter.name}' is a source, so it must return weights of 0 or more.")
    weights, advantages = np.ones(len(raw)), np.concatenate([credit.advantages for credit in credits])
    if mask.any():
        weights[mask] = token_weights(raw[mask], advantages[mask], bounds=weighter.traits.bounds, **weighter.options)
    return np.split(weights, np.cumsum([len(own) for own in factors])[:-1])


def _scaled(credit: Credit, factors: Floats, masks: bool) -> Credit:
    return replace(
        credit,
        advantages=credit.advantages * factors,
        mask=credit.mask & (factors != 0) if masks else credit.mask,
        ce_weights=None if credit.ce_weights is None else credit.ce_weights * factors,
    )
