"""Rewards, and the scoring of traces with them."""

from rlkit.rewards import builtin, labels  # noqa: F401  (importing registers them)
