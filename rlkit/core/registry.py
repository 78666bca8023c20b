"""The kinds of component, each with its decorator. Built-ins register exactly as a user's plugin does."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from rlkit.core.components import Check, Registry, T
from rlkit.core.errors import ConfigError, suggest
from rlkit.core.trace import Measure, Task, Trace
from rlkit.core.validation import Strict

Scope = Literal["rollout", "group", "batch"]
Term = Literal["rl", "ce"]


class FilterOptions(Strict):
    enforce: bool = True  # false only counts


class SourceOptions(Strict):
    sigma: Annotated[float, Field(ge=0)] = 0.0
    quantile: Annotated[float, Field(gt=0, le=1)] = 0.95
    negative_scale: Annotated[float, Field(ge=0)] = 1.0


class ToolOptions(Strict):
    timeout: Annotated[float, Field(gt=0)] = 30.0  # seconds


def _among(owner: str, trait: str, values: Iterable[str], choices: Any) -> tuple[str, ...]:
    values = (values,) if isinstance(values, str) else tuple(values)
    for value in values:
        if value not in get_args(choices):
            raise ConfigError(f"The {owner} has the unknown {trait} '{value}'. {suggest(value, get_args(choices))}")
    return values


class AdvantageRegistry(Registry):
    """`scope` says what an estimator takes, and `loss` which term the plain numbers that it returns are for.

    `needs` names what it reads from `branch.measured`. With `nonnegative` it is refused where a reward can be below 0.
    One that `rescales` each part of the reward is refused beside a KL in the reward, whose coefficient it would undo.
    A `sequential` one takes a trace's tokens for one line in time, and is refused where the environment forks.
    One that `observes` trains on the environment's text, and a run that has none says so.
    One that `distils` goes by log-probs against the sampler's and not by rewards, and is refused beside what would
    spoil that.
    `model` is the parameter that names a model which it asks for log-probs.
    `task(task, **parameters)` says why it cannot train on a task, as the data loads.
    """

    def __call__(
        self,
        name: str,
        *,
        scope: Scope = "group",
        loss: Term = "rl",
        needs: Iterable[Measure] = (),
        nonnegative: bool = False,
        rescales: bool = False,
        sequential: bool = False,
        observes: bool = False,
        distils: bool = False,
        model: str | None = None,
        task: Callable[..., str | None] | None = None,
        check: Check | None = None,
    ) -> Callable[[T], T]:
        owner = f"advantage '{name}'"
        _among(owner, "scope", scope, Scope)
        _among(owner, "loss", loss, Term)
        needed = _among(owner, "need", needs, Measure)
        traits: dict[str, Any] = {"scope": scope, "loss": loss, "needs": needed, "model": model, "task": task}
        traits |= {"sequential": sequential or "values" in needed, "observes": observes, "distils": distils}
        return self._decorator(name, check, traits | {"nonnegative": nonnegative, "rescales": rescales})


class WeighterRegistry(Registry):
    """With `scope="batch"` it takes all the step's traces. `needs` names what it reads from `branch.measured`.

    If it `masks`, a factor of 0 takes the token out of every term and of the aggregator's counts.
    A `source` gives raw weights, which are then smoothed, capped and brought to a mean of 1, and held to `bounds`.
    """

    def __call__(
        self,
        name: str,
        *,
        scope: Literal["rollout", "batch"] = "rollout",
        needs: Iterable[Measure] = (),
        masks: bool = False,
        source: bool = False,
        bounds: tuple[float, float] = (0, math.inf),
        check: Check | None = None,
    ) -> Callable[[T], T]:
        owner = f"weighter '{name}'"
        _among(owner, "scope", scope, Literal["rollout", "batch"])
        traits = {"scope": scope, "needs": _among(owner, "need", needs, Measure), "masks": masks, "source": source}
        return self._decorator(name, check, traits | {"bounds": bounds}, SourceOptions if source else Strict)


class FilterRegistry(Registry):
    """One that `reads_logprobs`, the sampler's, is refused beside an actor that reports none."""

    def __call__(self, name: str, *, reads_logprobs: bool = False, check: Check | None = None) -> Callable[[T], T]:
        return self._decorator(name, check, {"reads_logprobs": reads_logprobs}, FilterOptions)


class EnvironmentRegistry(Registry):
    """Only one that `forks` may call `chat.fork`, so that what cannot take forks is refused before launch."""

    def __call__(self, name: str, *, forks: bool = False, check: Check | None = None) -> Callable[[T], T]:
        return self._decorator(name, check, {"forks": forks})


class ToolRegistry(Registry):
    """The model gives a tool's positional arguments, and is told their types and its docstring."""

    takes_any_arguments = True

    def __call__(self, name: str, *, check: Check | None = None) -> Callable[[T], T]:
        return self._decorator(name, check, {}, ToolOptions)


class ShaperRegistry(Registry):
    """`negative`, which may be a function of its parameters, says whether it can take a reward below 0."""

    def __call__(
        self, name: str, *, negative: Callable[..., bool] | bool = False, check: Check | None = None
    ) -> Callable[[T], T]:
        return self._decorator(name, check, {"negative": negative if callable(negative) else lambda **_: negative})


class LossRegistry(Registry):
    """One whose ratio is `against_sampler` gets no further correction for the sampler's mismatch.

    A `proportional` one is 0 wherever the advantage is, so a trace with no advantage need not go through the model.
    """

    def __call__(
        self, name: str, *, against_sampler: bool = False, proportional: bool = False, check: Check | None = None
    ) -> Callable[[T], T]:
        return self._decorator(name, check, {"against_sampler": against_sampler, "proportional": proportional})


class RewardRegistry(Registry):
    """Every keyword is optional.

    `gold` says why a task's answer cannot be judged, as the data loads; False means that the reward needs no answer.
    `golds` is given the training data's distinct answers before anything is scored.
    `numeric` says that it compares numbers or maths, so that a worked solution stands for its final answer.
    `instruction` is what a prompt must ask for, for the reward to find the answer.
    `answer` extracts the answer that a trace votes for in majority@k.
    `by_group` rewards take a group and return a list.
    `model` is the parameter that names one of the config's `models`.
    `negative` says that its score can be below 0.
    One that `follows` runs after the others, and may read `trace.correctness`.
    `needs` names what it has a model measure, so that a run whose data cannot give that says so.
    For a class, `gold`, `golds`, `instruction` and `answer` may be its methods.
    """

    def __call__(
        self,
        name: str,
        *,
        check: Check | None = None,
        gold: Callable[[Task], str | None] | Literal[False] | None = None,
        golds: Callable[..., None] | None = None,
        numeric: bool = False,
        instruction: Callable[[Task], str] | None = None,
        answer: Callable[[Trace], str | None] | None = None,
        by_group: bool = False,
        model: str | None = None,
        negative: bool = False,
        follows: bool = False,
        needs: Iterable[Measure] = (),
    ) -> Callable[[T], T]:
        traits = {"gold": gold, "instruction": instruction, "answer": answer, "by_group": by_group, "model": model}
        return self._decorator(
            name,
            check,
            traits
            | {
                "needs_answer": gold is not False,
                "golds": golds,
                "numeric": numeric,
                "negative": negative,
                "follows": follows,
                "needs": _among(f"reward '{name}'", "need", needs, Measure),
            },
        )


reward = RewardRegistry("reward")
shaper = ShaperRegistry("shaper")
filter = FilterRegistry("filter")
advantage = AdvantageRegistry("advantage")
weighter = WeighterRegistry("weighter")
aggregator = Registry("aggregator")
loss = LossRegistry("loss")
generator = Registry("generator")
environment = EnvironmentRegistry("environment")
tool = ToolRegistry("tool")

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
