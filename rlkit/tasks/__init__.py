"""Questions, their prompts and their rewards."""

from rlkit.tasks import arithmetic, rewards  # noqa: F401  (importing registers them)
