"""Reinforcement learning on language models. Importing this loads no model, PyTorch, Ray or vLLM."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlkit import algorithm, envs, grounding, rewards  # noqa: F401  (importing registers the built-in components)
from rlkit.algorithm.losses import ClipRange, LossInputs
from rlkit.config.registry import (
    advantage,
    aggregator,
    environment,
    filter,
    generator,
    loss,
    reward,
    shaper,
    tool,
    weighter,
)
from rlkit.config.schedule import Schedule
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ConfigError, RunError
from rlkit.core.images import Image
from rlkit.core.trace import Branch, Credit, Role, Task, Trace
from rlkit.data.loading import load_tasks
from rlkit.envs.chat import Chat
from rlkit.records.result import Result
from rlkit.rewards.math.verify import verify_math

if TYPE_CHECKING:
    from rlkit.launch.arguments import Overrides, Rewards

__all__ = [
    "Branch",
    "Chat",
    "ClipRange",
    "ConfigError",
    "Context",
    "Credit",
    "Image",
    "Limits",
    "LossInputs",
    "Result",
    "Role",
    "RunError",
    "Schedule",
    "Task",
    "Trace",
    "advantage",
    "aggregator",
    "environment",
    "filter",
    "generator",
    "load_tasks",
    "loss",
    "reward",
    "score",
    "shaper",
    "tool",
    "train",
    "verify_math",
    "weighter",
]


def train(
    overrides: "Overrides" = (),
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: "Rewards | None" = None,  # noqa: F811
) -> Result:
    """Run one job: `train({"algorithm": "grpo", "seed": 1})`, or `train(["algorithm=grpo", "seed=1"])`.

    `data` and `eval_data` are a `datasets.Dataset`, a data frame or a list of dicts, or a dict of those by name.
    `rewards` are functions, in rlkit's, TRL's, verl's or OpenRLHF's form, and the names of registered rewards.

    Raises `ConfigError` for a mistake in config or data, and `RunError` where a run cannot go on. Ctrl-C and
    SIGTERM save a checkpoint and raise `KeyboardInterrupt`.
    """
    from rlkit.launch.entry import launch_one

    return launch_one(overrides, data, eval_data, rewards)


def score(
    overrides: "Overrides",
    replies: Sequence[str],
    *,
    data: Any = None,
    rewards: "Rewards | None" = None,  # noqa: F811
) -> list[dict[str, float | None]]:
    """Each reward's score of one reply for each row of `task.train`, in the file's order. It loads no policy."""
    from rlkit.launch.entry import score_replies

    return score_replies(overrides, replies, data, rewards)
