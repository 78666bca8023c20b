"""Episodes: an environment talks to a model through a chat, and the chat becomes a trace."""

from rlkit.tasks.episodes import environments  # noqa: F401  (importing registers it)
