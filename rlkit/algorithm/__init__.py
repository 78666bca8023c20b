"""The components that presets are made of, and the order in which they apply."""

# Importing registers them.
from rlkit.algorithm import advantages, aggregators, distillation, filters, losses, shapers, weighters  # noqa: F401
