"""A run's memory plan, and what the user is told of it."""

from collections.abc import Iterator
from dataclasses import replace

from rlkit.cast import Cast
from rlkit.cluster.memory_plan import MemoryPlan, Parts
from rlkit.cluster.placement import GIB, Placement
from rlkit.cluster.sizing import Given, fit, remedies
from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings
from rlkit.model.dimensions import Dimensions
from rlkit.model.pretrained import Pretrained


def plan_memory(cast: Cast, placement: Placement, policy: Pretrained) -> MemoryPlan:
    """Before the data are read, so for a prompt of one token. `sized` has yet to choose its sizes."""
    settings, rollout, trainer = cast.settings, cast.settings.rollout, cast.settings.trainer

    def trained(model: Pretrained) -> Dimensions:
        if settings.model.lora.rank and cast.training:
            return model.with_adapters(settings.model.lora)
        return replace(model.dimensions, tower_frozen=model.dimensions.tower_frozen or settings.model.freeze_vision)

    traces, own = trainer.prompts_per_step * rollout.group_size * cast.training, trained(policy)
    response = rollout.max_response_tokens if cast.training else settings.eval_response_tokens
    critic = cast.opened.get("critic")
    if trainer.activation_checkpointing and cast.training and not own.checkpointable:
        raise ConfigError(
            f"trainer.activation_checkpointing: {policy.name} has no layers that transformers can checkpoint. "
            "Set it to auto."
        )
    return MemoryPlan(
        placement=placement,
        policy=own,
        critic=(trained(critic) if critic else own) if cast.training and cast.algorithm.critic else None,
        frozen=tuple(cast.opened[name].dimensions for name in cast.beside_the_policy(placement)),
        training=cast.training,
        copies_the_policy=cast.copies_the_policy,
        overlap=cast.training and rollout.max_staleness > 0,
        prompt_tokens=1,
        response_tokens=response,
        longest_reply=max(response, settings.eval_response_tokens) if settings.task.eval else response,
        group_size=rollout.group_size if cast.training else settings.eval.samples,
        minibatch_traces=-(-traces // trainer.minibatches),
        most_samples=max(1, traces),
        most_prompts=trainer.prompts_per_step if cast.training else 1,
    )


def sized(memory: MemoryPlan, settings: Settings) -> MemoryPlan:
    """With a value for each setting that is `auto`."""
    return fit(memory, _given(settings))


def shortfall(memory: MemoryPlan, settings: Settings) -> str | None:
    """Why the run clearly will not fit, with what would."""
    if memory.fits:
        return None
    if memory.fits_the_device:
        need = f"in the host's memory: it needs {_gib(memory.host)}, with {_host_offer(memory)}"
    else:
        need = f"on {memory.placement.device}: it needs at least {memory.least / GIB:.1f} GiB, with {_offer(memory)}"
    found = "".join(f"\n  {overrides}" for overrides in remedies(memory, _given(settings)))
    return (
        f"model.path: {settings.model.path} does not fit {need}. "
        + (f"By the plan it would fit with any one of these:{found}\n" if found else "")
        + "Choose a smaller model or more hardware, or try anyway with cluster.check_memory=false."
    )


def memory_rows(memory: MemoryPlan) -> Iterator[tuple[str, str]]:
    yield "memory", _verdict(memory)
    for phase, parts in memory.phases.items():
        yield f"for {phase}", _itemised(parts)
    if memory.host:
        known = memory.placement.host_capacity
        yield "on the host", f"{_itemised(memory.host)} ({_host_offer(memory) if known else 'for each machine'})"
    sizes = [f"sampling {memory.sequences} replies at a time"]
    if memory.training:
        sizes.append(f"training on {memory.micro_batch_tokens:,} tokens at a time")
    if memory.training and memory.checkpointed_layers:
        sizes.append(f"with activation checkpointing in {memory.checkpointed_layers} of {memory.policy.layers} layers")
    yield "batches", ", ".join(sizes)


def _given(settings: Settings) -> Given:
    cluster, trainer = settings.cluster, settings.trainer
    return Given(
        zero_stage=cluster.zero_stage,
        offload=None if cluster.offload == "auto" else cluster.offload,
        checkpointing=trainer.activation_checkpointing,
        micro_batch_tokens=trainer.micro_batch_tokens,
        max_sequences=settings.rollout.max_sequences,
    )


def _verdict(memory: MemoryPlan) -> str:
    capacity, peak = memory.placement.capacity, f"up to {memory.peak / GIB:.1f} GiB"
    if not memory.fits_the_device:
        return f"does not fit: at least {memory.least / GIB:.1f} GiB, with {_offer(memory)}"
    if not memory.fits_the_host:
        return f"does not fit: {_gib(memory.host)} on the host, with {_host_offer(memory)}"
    if capacity is None:
        return f"{peak}; the device does not say how much it has"
    if memory.peak > capacity:
        return f"fits once the batch sizes have been halved as needed; as set, it takes {peak}, with {_offer(memory)}"
    return f"fits: {peak}, with {_offer(memory)}"


def _itemised(parts: Parts) -> str:
    listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB)
    return f"{_gib(parts)}: {listed}"


def _gib(parts: Parts) -> str:
    return f"{sum(parts.values()) / GIB:.1f} GiB"


def _offer(memory: MemoryPlan) -> str:
    placement = memory.placement
    where = "on each GPU" if placement.on_gpus or placement.imagined else "free"
    return f"{(placement.capacity or 0) / GIB:.1f} GiB {where}"


def _host_offer(memory: MemoryPlan) -> str:
    return f"{(memory.placement.host_capacity or 0) / GIB:.1f} GiB free"
