"""What a component may know of the run it is part of."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from rlkit.core.errors import ConfigError

TOKENS_USED = "tokens_used"  # a metric that ends in this is a step's sum, and not its mean
_TAKEN = ("step", "accuracy", "entropy", "grad_norm", "updates", "reward/mean", "loss/total")


@dataclass(frozen=True)
class Limits:
    """The sizes of a run."""

    steps: int
    prompts_per_step: int
    group_size: int
    max_prompt_tokens: int
    max_response_tokens: int
    vocabulary: int | None = None  # None in a `check`, which comes before the model is opened
    first_steps: int | None = None  # `steps` at the first launch of a run that has been resumed

    @property
    def horizon(self) -> int:
        """The steps that schedules span."""
        return self.first_steps or self.steps


class RngStream(IntEnum):
    """Each use of randomness has a stream of its own, so that drawing from one never disturbs another."""

    DATA = 0
    ROLLOUT = 1
    EVALUATION = 2
    COMPONENTS = 3
    EPOCHS = 4


def seeded_rng(seed: int, stream: RngStream, index: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))


@dataclass
class Context:
    """One step. A component gets it as its second positional argument, if it declares one."""

    step: int  # from 1; 0 is the evaluation before training
    limits: Limits
    rng: np.random.Generator
    logged: dict[str, list[float]] = field(default_factory=dict)

    @property
    def progress(self) -> float:
        """The fraction of the run that is done as this step begins. In an extension of the run it stays at 1."""
        return min(max(self.step - 1, 0) / max(self.limits.horizon, 1), 1.0)

    def log(self, name: str, value: float) -> None:
        """Add a metric to this step. Several values under one name are averaged."""
        if name in _TAKEN:
            raise ConfigError(f"A component logged '{name}', which is one of rlkit's own metrics. Use another name.")
        self.logged.setdefault(name, []).append(float(value))

    @property
    def metrics(self) -> dict[str, float]:
        means = {name: v[0] if len(set(v)) == 1 else float(np.mean(v)) for name, v in self.logged.items()}
        return means | {name: sum(v) for name, v in self.logged.items() if name.endswith(f"/{TOKENS_USED}")}
