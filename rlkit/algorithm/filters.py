"""Filters: which groups take part in a step. The rollout samples others in place of those dropped."""

from rlkit.core import registry
from rlkit.core.context import Limits
from rlkit.core.trace import Group, is_flat


def _needs_a_group(limits: Limits) -> None:
    if limits.steps and limits.group_size < 2:
        raise ValueError("would drop every group of one. Raise rollout.group_size, or set algorithm.filters=[].")


@registry.filter("dynamic_sampling", check=_needs_a_group)
def dynamic_sampling(group: Group) -> bool:
    """Keep a group only if its correctness scores differ (DAPO, arXiv 2503.14476).

    It reads the unshaped scores: on shaped rewards, a length penalty would let all-wrong groups through.
    """
    return not is_flat([trace.correctness for trace in group if trace.correctness is not None])
