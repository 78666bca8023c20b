"""Shapers: changes to the rewards of a group, made before filters and advantages see them."""

import numpy as np

from rlkit.config import registry
from rlkit.config.settings import Amount
from rlkit.core.context import Context, Limits
from rlkit.core.trace import Group


def _cache_fits(limits: Limits, *, cache: int | None, **_: object) -> None:
    if cache is not None and not 0 <= cache <= limits.max_response_tokens:
        raise ValueError(
            f"cache is {cache}, but must be from 0 (off) to rollout.max_response_tokens ({limits.max_response_tokens})."
        )


@registry.shaper("soft_overlong", check=_cache_fits, negative=lambda cache, factor: cache != 0 and factor > 0)
def soft_overlong(group: Group, context: Context, *, cache: int | None = None, factor: Amount = 1.0) -> list[float]:
    """R - factor * clip((L - (L_max - cache)) / cache, 0, 1), for L sampled tokens (DAPO, arXiv 2503.14476).

    `cache` defaults to a quarter of L_max, and 0 turns the penalty off.
    """
    limit = context.limits.max_response_tokens
    cache = max(1, limit // 4) if cache is None else cache
    if cache == 0:
        return [trace.reward for trace in group]
    lengths = np.array([trace.length - trace.forked_tokens for trace in group])
    return list([trace.reward for trace in group] - factor * np.clip((lengths - (limit - cache)) / cache, 0, 1))
