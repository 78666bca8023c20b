"""The kinds of component, each with its decorator. Built-ins register exactly as a user's plugin does."""

from typing import Annotated

from pydantic import Field

from rlkit.config.components import Registry
from rlkit.config.validation import Strict


class FilterOptions(Strict):
    enforce: bool = True  # false only counts


class ToolOptions(Strict):
    timeout: Annotated[float, Field(gt=0)] = 30.0  # seconds


reward = Registry(
    "reward", ["gold", "golds", "instruction", "answer", "numeric", "by_group", "follows", "model", "negative", "needs"]
)
shaper = Registry("shaper", ["negative"])
filter = Registry("filter", ["reads_logprobs"], FilterOptions)
advantage = Registry(
    "advantage",
    ["scope", "loss", "needs", "nonnegative", "rescales", "sequential", "observes", "distils", "model", "task"],
)
weighter = Registry("weighter", ["scope", "needs", "masks", "source", "bounds"])
aggregator = Registry("aggregator")
loss = Registry("loss", ["against_sampler", "proportional"])
generator = Registry("generator")
environment = Registry("environment", ["forks"])
tool = Registry("tool", options=ToolOptions)

BY_SLOT: dict[str, Registry] = {
    "task.generator": generator,
    "task.environment": environment,
    "task.tools": tool,
    "task.rewards": reward,
    "algorithm.shapers": shaper,
    "algorithm.filters": filter,
    "algorithm.advantage": advantage,
    "algorithm.weighters": weighter,
    "algorithm.aggregator": aggregator,
    "algorithm.loss": loss,
}
