"""Reinforcement learning on language models. Importing this loads no model, PyTorch, Ray or vLLM."""

from collections.abc import Sequence

import rlkit.algorithm  # noqa: F401  (registers the built-in components, as rlkit.tasks does below)
from rlkit.algorithm.loss_inputs import ClipRange, LossInputs
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ConfigError, RunError
from rlkit.core.images import Image
from rlkit.core.registry import (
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
from rlkit.core.schedule import Schedule
from rlkit.core.trace import Branch, Credit, Role, Task, Trace
from rlkit.records.result import Result
from rlkit.tasks.data.loading import load_tasks
from rlkit.tasks.episodes.chat import Chat
from rlkit.tasks.rewards.verify import verify_math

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
    "shaper",
    "tool",
    "train",
    "verify_math",
    "weighter",
]


def train(overrides: Sequence[str] = ()) -> Result:
    """Run one job, given what would follow `rlkit` on a command line: `train(["algorithm=grpo", "seed=1"])`.

    Raises `ConfigError` for a mistake in config or data, and `RunError` where a run cannot go on. Ctrl-C and
    SIGTERM save a checkpoint and raise `KeyboardInterrupt`.
    """
    from rlkit.launch.entry import launch_one

    return launch_one(overrides)
