"""Rewards, and the scoring of traces with them."""

from rlkit.rewards import builtin, judge, labels, python_tests, sql  # noqa: F401  (importing registers them)
