"""Running out of memory: halve the batch and try again. Neither size has any bearing on samples or gradients."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rlkit.core.errors import OutOfMemory, RunError
from rlkit.core.probes import Probe
from rlkit.core.protocols import BatchLimits, Completion, Request, Sample, Sampling, Update, UpdateResult
from rlkit.core.stopwatch import Stopwatch
from rlkit.core.trace import Floats

T = TypeVar("T")
_KEYS = {"max_sequences": "rollout.max_sequences", "micro_batch_tokens": "trainer.micro_batch_tokens"}
_ADVICE = (
    "Lower rollout.max_response_tokens or rollout.max_prompt_tokens, set model.dtype=bf16 or "
    "trainer.activation_checkpointing=true, or use a smaller model or more memory."
)


@dataclass(eq=False)
class OomRetry:
    """A `Cluster` around another, or around a frozen model. The learner gets one call at a time.

    The limits that it arrives at are saved, and are used again on the same hardware with the same settings.
    """

    cluster: Any
    limits: BatchLimits
    hardware: str
    warn: Callable[[str], None]
    may_checkpoint: bool = False  # whether more layers may be checkpointed, when one sequence is too much
    updates: int = 0  # that may have changed the weights

    def __post_init__(self) -> None:
        self.busy = {"sampler": Stopwatch(), "learner": Stopwatch()}
        self._setting = {"hardware": self.hardware, **{size: getattr(self.limits, size) for size in _KEYS}}
        self._turn = asyncio.Lock()

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        with self.busy["sampler"]:
            return await self._retrying("generation", lambda: self.cluster.generate(requests, sampling))

    def end_session(self, session: int) -> None:
        self.cluster.end_session(session)

    async def score(self, model: str, samples: list[Sample], probe: Probe | None = None) -> list[Floats]:
        return await self._in_turn("scoring", lambda: self.cluster.score(model, samples, probe))

    async def update(self, update: Update) -> UpdateResult:
        result = await self._in_turn("training", lambda: self.cluster.update(update))
        self.updates += 1
        return result

    async def sync_weights(self) -> None:
        await self.cluster.sync_weights()

    async def save(self, folder: Path, *, weights_only: bool = False) -> None:
        await self.cluster.save(folder, weights_only=weights_only)

    async def restore(self, folder: Path) -> None:
        await self.cluster.restore(folder)

    def state_dict(self) -> dict[str, Any]:
        return {"setting": self._setting, "chunks": asdict(self.limits)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["setting"] == self._setting:
            self.limits = BatchLimits(**state["chunks"])

    async def resize(self, limits: BatchLimits) -> None:
        self.limits = limits

    async def _in_turn(self, site: str, work: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            with self.busy["learner"]:
                return await self._retrying(site, work)

    async def _retrying(self, site: str, work: Callable[[], Awaitable[T]]) -> T:
        size = "max_sequences" if site == "generation" else "micro_batch_tokens"
        while True:
            tried = getattr(self.limits, size)
            try:
                await self.cluster.resize(self.limits)
                return await work()
            except OutOfMemory as error:
                problem = f"Out of memory in {site}"
                if error.sequences == 1 and site == "training" and self.may_checkpoint:
                    self.may_checkpoint, self.limits = False, replace(self.limits, checkpoint_all_layers=True)
                    self.warn(f"{problem}. Going on with every layer checkpointed. ({error})")
                    continue
                if error.sequences == 1:
                    raise RunError(f"{problem}, with one sequence at a time. {_ADVICE} ({error})") from None
                # Half of what failed, which may have been far below the limit. Another call may have got there first.
                if getattr(self.limits, size) == tried:
                    half: Any = max(1, min(error.size, tried) // 2)
                    self.limits = replace(self.limits, **{size: half})
                    self.warn(f"{problem}. Going on with {_KEYS[size]}={half}, to the same result. ({error})")
