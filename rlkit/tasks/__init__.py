"""Questions, their prompts and their rewards."""

from rlkit.tasks import arithmetic, calculator, episodes, gym, rewards, shapes  # noqa: F401  (importing registers them)
