"""The memory that a run will take on each device, worked out from its models' configs alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from rlkit.cluster.placement import GIB, Placement
from rlkit.model.dimensions import ACCELERATOR_FACTOR, CHUNK_LOGITS, KEPT_CHUNKS, Dimensions

RUNTIME = {"cpu": 0.7 * GIB, "other": 1.5 * GIB}  # of one process: libraries, a device's context, buffers
CHUNK_BYTES = {"cpu": 4 * CHUNK_LOGITS, "other": 4 * CHUNK_LOGITS * ACCELERATOR_FACTOR}
BUCKET_BYTES = 1 * GIB  # in flight, as gradients are reduced or weights are sent
USABLE = 0.9  # of a GPU, for what vLLM reserves ahead
CPU_CACHE_BYTES = 2 * GIB  # of an engine, unless two sequences need more
SUGGESTED_RANK = 32
LEAST_LORA_LR = 1e-5  # an adapter that adds less than about 1e-4 to a weight is partly lost when merged in bf16

Parts = dict[str, float]  # bytes, by what they hold


@dataclass(frozen=True)
class MemoryPlan:
    """For responses that all run to their limit."""

    placement: Placement
    policy: Dimensions
    critic: Dimensions | None
    frozen: tuple[Dimensions, ...]  # the named models beside the policy
    training: bool
    copies_the_policy: bool  # as the reference
    overlap: bool
    checkpointing: bool
    prompt_tokens: int
    response_tokens: int
    group_size: int
    minibatch_traces: int
    micro_batch_tokens: int
    sequences: int  # that one sampler generates at once

    @property
    def phases(self) -> dict[str, Parts]:
        """What one device holds, at each of the times or in each of the roles at which it may be fullest."""
        placement, resident, passing = self.placement, self._resident(), self._passing() if self.training else {}
        if placement.backend == "embedded":
            training = _sum(resident, passing, self._sampler() if self.overlap else {})
            found = {"training": training, "sampling": _sum(resident, self._sampler())}
        elif not placement.on_gpus:
            workers = placement.engines * placement.tensor_parallel
            found = {"all workers": _sum(*[resident, passing] * placement.learners, *[self._engine()] * workers)}
        elif placement.colocated:
            training = _sum(resident, passing, {"runtime": RUNTIME["other"]})
            found = {"training": training, "sampling": _sum(resident, self._engine(), {"buffers": BUCKET_BYTES})}
        else:
            found = {"a learner": _sum(resident, passing), "an engine": self._engine()}
        return {name: parts for name, parts in found.items() if self.training or name != "training"}

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def least(self) -> float:
        """With one sequence at a time, to which a run backs off by itself."""
        return replace(self, micro_batch_tokens=1, sequences=1).peak

    @property
    def engine_share(self) -> float:
        """Of a GPU, for an engine's weights and cache."""
        if not (self.placement.colocated and self.placement.capacity):
            return USABLE
        return max(0.05, USABLE - (sum(self._resident().values()) + BUCKET_BYTES) / self.placement.capacity)

    def cpu_cache_bytes(self, model: Dimensions) -> int:
        sequence = model.cached * self._width * (self._length + 64)  # vLLM rounds up to blocks, and keeps one back
        return max(2 * sequence, min(self.sequences * sequence, CPU_CACHE_BYTES))

    def remedies(self) -> list[str]:
        """A few of the smallest sets of overrides with which it would fit."""
        changes = dict(self._changes())
        for size in range(1, len(changes) + 1):
            found = []
            for names in combinations(changes, size):
                changed = self
                for name in names:
                    changed = changes[name](changed)
                if changed.least <= (self.placement.capacity or 0):
                    found.append(" ".join(names))
            if found:
                return found[:3]
        return []

    def _changes(self) -> Iterator[tuple[str, Callable[["MemoryPlan"], "MemoryPlan"]]]:
        """Those that leave the experiment as it is come first."""

        def placed(**changes: object) -> Callable[[MemoryPlan], MemoryPlan]:
            return lambda plan: replace(plan, placement=replace(plan.placement, **changes))  # type: ignore[arg-type]

        placement, model = self.placement, self.policy
        yield "trainer.activation_checkpointing=true", lambda plan: replace(plan, checkpointing=True)
        if placement.on_gpus:
            yield "cluster.zero_stage=3", placed(zero_stage=3)
            if placement.zero_stage >= 2:
                yield "cluster.offload=optimizer", placed(offload="optimizer")
            wider = 2 * placement.tensor_parallel
            if placement.engines % 2 == 0 == model.heads % wider and wider <= placement.learners // placement.nodes:
                yield f"cluster.tensor_parallel={wider}", placed(tensor_parallel=wider)
        if model.tower:
            yield "model.freeze_vision=true", lambda plan: replace(plan, policy=replace(plan.policy, tower_frozen=True))
        yield "model.dtype=bf16", placed(precision="bf16")
        edges = 7 * model.hidden + 2 * (model.heads + model.key_heads) * model.head_size + 3 * model.inner

        def adapted(own: Dimensions) -> Dimensions:
            return replace(own, adapters=own.adapters or SUGGESTED_RANK * model.layers * edges)

        yield (
            f"model.lora.rank={SUGGESTED_RANK} trainer.lr={2 * LEAST_LORA_LR:g}",
            lambda plan: replace(plan, policy=adapted(model), critic=plan.critic and adapted(plan.critic)),
        )
        half = max(1, self.response_tokens // 2)
        yield f"rollout.max_response_tokens={half}", lambda plan: replace(plan, response_tokens=half)

    @property
    def _width(self) -> int:
        return 4 if self.placement.precision == "fp32" else 2

    @property
    def _length(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def _lean(self) -> bool:
        on_one_cpu = self.placement.backend == "embedded" and self._kind == "cpu" and self._width == 4
        return on_one_cpu and self.policy.llama_style and not (self.policy.adapters or self.checkpointing)

    @property
    def _kind(self) -> str:
        return "cpu" if self.placement.device == "cpu" else "other"

    def _share(self, stage: int) -> float:
        """Of what ZeRO divides from this stage on."""
        return 1 / self.placement.learners if self.placement.zero_stage >= stage else 1

    def _resident(self) -> Parts:
        """What a learner holds between its steps."""
        placement, width = self.placement, self._width
        trained_width = width if placement.zero_stage >= 2 else 4
        offloaded = placement.on_gpus and placement.offload != "none"
        weights_share = 0 if placement.on_gpus and placement.offload == "all" else self._share(3)

        def weights(model: Dimensions) -> float:
            own = (
                width * model.parameters + trained_width * model.adapters
                if model.adapters
                else trained_width * model.parameters
            )
            return own * weights_share

        models = [self.policy, *filter(None, [self.critic])]
        trained = sum(model.trained for model in models) * (self.training and not offloaded)
        copy = weights(self.policy) * (self.copies_the_policy and not self.policy.adapters)
        return {
            "weights": sum(map(weights, models)),
            "other models": copy + width * weights_share * sum(model.parameters for model in self.frozen),
            "optimizer": trained * (12 if placement.zero_stage else 8) * self._share(1),
            "gradients": 4 * trained * self._share(2) * (placement.zero_stage == 3),  # that one keeps its buffer
            "runtime": RUNTIME[self._kind],
        }

    def _passing(self) -> Parts:
        """What comes on top in an update."""
        placement, model, width = self.placement, self.policy, self._width
        traces = -(-self.minibatch_traces // placement.learners)
        whole = traces * self.response_tokens + -(-traces // self.group_size) * self.prompt_tokens
        tokens = max(self._length, min(self.micro_batch_tokens, whole))
        # Norms keep their values in fp32. Queries and keys are kept before and after the rotation and the gather.
        attention = (4 * model.heads + 4 * model.key_heads) * model.head_size
        layer = tokens * (4 * 4 * model.hidden + width * (2 * model.hidden + attention + 4 * model.inner))
        lean = self._lean
        if lean:
            layer = tokens * 4 * (2 * model.hidden + attention * 3 // 4 + 2 * model.inner)
        kept = (
            4 * tokens * model.hidden * model.layers + 2 * layer if self.checkpointing else (model.layers + 1) * layer
        )
        if not (model.adapters or model.tower_frozen):  # as if a prompt were all pictures
            groups = -(-tokens // (self.prompt_tokens + self.group_size * self.response_tokens))
            kept += width * groups * self.prompt_tokens * model.tower_activations // (8 if self.checkpointing else 1)
        trained, head = model.trained, model.hidden * model.vocabulary
        # Under offload too, ZeRO-2 sums bf16 gradients in an fp32 buffer on the GPU.
        held = placement.zero_stage == 3 or (placement.on_gpus and placement.offload != "none" and width == 4)
        cast = width == 2 and placement.zero_stage < 2 and not model.adapters
        chunk, every = CHUNK_BYTES[self._kind], 4 * tokens * model.vocabulary
        logits = 3 * min(chunk, every) + min(KEPT_CHUNKS * chunk, every)
        return {
            "weights": 2 * model.parameters * cast + 2 * width * head * (placement.zero_stage == 3),
            "gradients": 4 * trained * self._share(2) * (not held),
            "activations": kept,
            "logits": logits + 8 * head * (not (model.adapters or lean)),
            "buffers": min(BUCKET_BYTES, 8 * trained) * (placement.zero_stage > 0),
        }

    def _sampler(self) -> Parts:
        model, rows = self.policy, self.sequences
        tokens = rows * self.response_tokens + -(-rows // self.group_size) * self.prompt_tokens
        copied = model.trained * (self.overlap or self._width == 2)
        return {
            "weights": self._width * copied,
            "KV cache": self._width * model.cached * tokens,
            "logits": 20 * rows * model.vocabulary,  # with their log-softmax, and its running sum in fp64
        }

    def _engine(self) -> Parts:
        model, parallel = self.policy, self.placement.tensor_parallel
        parts = {"weights": self._width * model.parameters / parallel, "runtime": 2 * RUNTIME[self._kind]}
        if not self.placement.on_gpus:
            return parts | {"KV cache": self.cpu_cache_bytes(model)}
        one = self._width * model.cached * self._length / min(parallel, max(model.key_heads, 1))
        left = self.engine_share * (self.placement.capacity or 0) - sum(parts.values())  # vLLM takes all of this
        return parts | {"KV cache": max(one, left)}


def _sum(*holdings: Parts) -> Parts:
    names = dict.fromkeys(name for parts in holdings for name in parts)
    return {name: sum(parts.get(name, 0) for parts in holdings) for name in names}
