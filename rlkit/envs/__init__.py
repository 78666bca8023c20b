"""What the policy acts in: chats, tools and the built-in tasks."""

from rlkit.envs import arithmetic, calculator, environments, gym, shapes  # noqa: F401  (importing registers them)
