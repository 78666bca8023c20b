"""Rewards, and the scoring of traces with them."""

from rlkit.tasks.rewards import builtin, grounding, labels  # noqa: F401  (importing registers them)
