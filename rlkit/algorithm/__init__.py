"""The components that presets are made of, and the order in which they apply."""

from rlkit.algorithm import advantages, aggregators, filters, losses, shapers  # noqa: F401  (importing registers them)
