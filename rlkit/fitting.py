"""A run's memory plan, and what the user is told of it."""

from collections.abc import Iterator
from dataclasses import replace

from rlkit.cast import Cast
from rlkit.cluster.memory_plan import MemoryPlan
from rlkit.cluster.placement import GIB, Placement
from rlkit.model.dimensions import Dimensions
from rlkit.model.pretrained import Pretrained


def plan_memory(cast: Cast, placement: Placement, policy: Pretrained) -> MemoryPlan:
    """Before the data are read, so for a prompt of one token."""
    settings, rollout, trainer = cast.settings, cast.settings.rollout, cast.settings.trainer

    def trained(model: Pretrained) -> Dimensions:
        if settings.model.lora.rank and cast.training:
            return model.with_adapters(settings.model.lora)
        return replace(model.dimensions, tower_frozen=settings.model.freeze_vision)

    traces, own = trainer.prompts_per_step * rollout.group_size * cast.training, trained(policy)
    critic = cast.opened.get("critic")
    return MemoryPlan(
        placement=placement,
        policy=own,
        critic=(trained(critic) if critic else own) if cast.training and cast.algorithm.critic else None,
        frozen=tuple(cast.opened[name].dimensions for name in cast.beside_the_policy(placement)),
        training=cast.training,
        copies_the_policy=cast.copies_the_policy,
        overlap=cast.training and rollout.max_staleness > 0,
        checkpointing=trainer.activation_checkpointing,
        prompt_tokens=1,
        response_tokens=rollout.max_response_tokens if cast.training else settings.eval_response_tokens,
        group_size=rollout.group_size if cast.training else settings.eval.samples,
        minibatch_traces=-(-traces // trainer.minibatches),
        micro_batch_tokens=trainer.micro_batch_tokens,
        sequences=max(1, min(rollout.max_sequences, traces)),
    )


def shortfall(memory: MemoryPlan, name: str) -> str | None:
    """Why the run clearly will not fit, with what would."""
    placement = memory.placement
    if placement.capacity is None or memory.least <= placement.capacity:
        return None
    remedies = "".join(f"\n  {overrides}" for overrides in memory.remedies())
    return (
        f"model.path: {name} does not fit on {placement.device}: it needs at least {memory.least / GIB:.1f} GiB, "
        f"with {_offer(placement)}. "
        + (f"By the plan it would fit with any one of these:{remedies}\n" if remedies else "")
        + "Choose a smaller model or more hardware, or try anyway with cluster.check_memory=false."
    )


def memory_rows(memory: MemoryPlan) -> Iterator[tuple[str, str]]:
    placement = memory.placement
    tight = placement.capacity and memory.least <= placement.capacity < memory.peak
    offer = f", with {_offer(placement)}" if placement.capacity else ""
    yield "memory", f"up to {memory.peak / GIB:.1f} GiB{offer}" + "; smaller chunks are taken if need be" * bool(tight)
    for phase, parts in memory.phases.items():
        listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB)
        yield f"for {phase}", f"{sum(parts.values()) / GIB:.1f} GiB: {listed}"


def _offer(placement: Placement) -> str:
    return f"{(placement.capacity or 0) / GIB:.1f} GiB {'on each GPU' if placement.on_gpus else 'free'}"
