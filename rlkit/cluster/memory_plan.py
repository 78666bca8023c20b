"""The memory that a run will take on each device, worked out from its models' configs alone."""

from dataclasses import dataclass, replace

from rlkit.cluster.placement import GIB, Placement
from rlkit.model.dimensions import ACCELERATOR_FACTOR, CHUNK_LOGITS, KEPT_CHUNKS, Dimensions

RUNTIME = {"cpu": 0.7 * GIB, "other": 1.5 * GIB}  # of one process: libraries, a device's context, buffers
CHUNK_BYTES = {"cpu": 4 * CHUNK_LOGITS, "other": 4 * CHUNK_LOGITS * ACCELERATOR_FACTOR}
BUCKET_BYTES = 1 * GIB  # in flight, as gradients are reduced or weights are sent
USABLE = 0.9  # of a GPU, for what vLLM reserves ahead
CPU_CACHE_BYTES = 2 * GIB  # of an engine, unless two sequences need more
HOST_RUNTIME = 2 * GIB  # of one process that uses a GPU
BATCHED_TOKENS = (16384, 8192, 4096, 2048)  # that an engine on a GPU may take in one pass

Breakdown = dict[str, float]  # bytes, by what they hold


@dataclass(frozen=True)
class MemoryPlan:
    """The worst case, in which every response runs to the length limit."""

    placement: Placement
    policy: Dimensions
    critic: Dimensions | None
    frozen: tuple[Dimensions, ...]  # the named models beside the policy
    training: bool
    copies_the_policy: bool  # as the reference
    overlap: bool
    prompt_tokens: int
    response_tokens: int
    longest_reply: int  # in training or evaluation
    group_size: int
    minibatch_traces: int
    most_samples: int  # that a step or an evaluation asks for at once
    most_prompts: int  # the distinct prompts among those
    checkpointed_layers: int = 0
    micro_batch_tokens: int = 1
    max_sequences: int = 1

    @property
    def sequences(self) -> int:
        """How many sequences one sampler generates at once."""
        return min(self.max_sequences, self.most_samples)

    @property
    def phases(self) -> dict[str, Breakdown]:
        """What one device holds, at each of the times or in each of the roles at which it may be fullest."""
        placement, resident = self.placement, self._resident()
        transient = self._transient() if self.training else {}
        if placement.engines == 0:
            count = 1 if placement.on_gpus else placement.learners
            return {"training" if self.training else "evaluation": _sum(*[resident, transient] * count)}
        if placement.backend == "embedded":
            training = _sum(resident, transient, self._sampler() if self.overlap else {})
            found = {"training": training, "sampling": _sum(resident, self._sampler())}
        elif not placement.on_gpus:
            workers = placement.engines * placement.tensor_parallel
            found = {"all workers": _sum(*[resident, transient] * placement.learners, *[self._engine()] * workers)}
        elif placement.colocated:
            training = _sum(resident, transient, {"runtime": RUNTIME["other"]})
            found = {"training": training, "sampling": _sum(resident, self._engine(), {"buffers": BUCKET_BYTES})}
        else:
            found = {"a learner": _sum(resident, transient), "an engine": self._engine()}
        return {name: parts for name, parts in found.items() if self.training or name != "training"}

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def least(self) -> float:
        """The peak with one sequence at a time, which is as far as a run can back off after running out of memory."""
        return replace(self, micro_batch_tokens=1, max_sequences=1).peak

    @property
    def host(self) -> Breakdown:
        """What the memory of each machine with GPUs holds at its fullest. Nothing, if the run is on a CPU."""
        placement = self.placement
        if not placement.device.startswith("cuda"):
            return {}
        learners = -(-placement.learners // placement.nodes)
        engines = -(-placement.engines * (1 + placement.tensor_parallel) // placement.nodes)
        runtime: Breakdown = {"runtime": HOST_RUNTIME * (1 + learners + engines if placement.on_gpus else 1)}
        models, share = [self.policy, *filter(None, [self.critic])], learners / placement.learners
        offloaded: Breakdown = {}
        if placement.offload != "none":
            # The fp32 weights and their gradient, Adam's moments, and DeepSpeed's buffers for the way to the GPU.
            buffers = 4 if placement.zero_stage == 3 else 2 if self._width == 2 else 8
            offloaded["optimizer"] = (8 + 8 * self.training + buffers) * share * sum(model.trained for model in models)
        if placement.offload == "all":
            parameters = sum(model.parameters for model in (*models, *self.frozen))
            if self.copies_the_policy and not self.policy.adapters:
                parameters += self.policy.parameters
            offloaded["weights"] = self._width * share * parameters
        if placement.on_gpus and placement.colocated and self._engine_adapter:
            offloaded["sleeping engines"] = self._engine_weights * placement.learners / placement.nodes
        # Weights that are to be fp32 are widened before they go to the device. The others are only mapped.
        widened = self._width == 4 or not (placement.zero_stage >= 2 or self.policy.adapters)
        loading: Breakdown = {"loading": 4 * self.policy.parameters * learners * widened}
        export: Breakdown = {"runtime": HOST_RUNTIME, "export": 4 * self.policy.parameters * bool(self.policy.adapters)}
        return max(runtime | offloaded, runtime | loading, export, key=lambda parts: sum(parts.values()))

    @property
    def fits_the_device(self) -> bool:
        return self.placement.capacity is None or self.least <= self.placement.capacity

    @property
    def fits_the_host(self) -> bool:
        return self.placement.host_capacity is None or sum(self.host.values()) <= self.placement.host_capacity

    @property
    def fits(self) -> bool:
        return self.fits_the_device and self.fits_the_host

    @property
    def engine_share(self) -> float:
        """The fraction of a GPU for an engine's weights and cache: vLLM's `gpu_memory_utilization`."""
        if not (self.placement.colocated and self.placement.capacity):
            return USABLE
        left = USABLE * self.placement.capacity - sum(self._resident().values()) - BUCKET_BYTES
        needed = self._engine_weights + RUNTIME["other"] + self._engine_token * self._sampled_length
        return min(USABLE, max(left, needed) / self.placement.capacity)

    @property
    def engine_tokens(self) -> int:
        """How many tokens the KV cache of an engine on GPUs holds."""
        return int(self._engine()["KV cache"] / max(self._engine_token, 1))

    @property
    def batched_tokens(self) -> int | None:
        """vLLM's `max_num_batched_tokens` on GPUs: the most whose activations take a tenth of the KV cache or less."""
        if not (self.placement.on_gpus and self.placement.engines):
            return None
        each = self._width * (4 * self.policy.hidden + 3 * self.policy.inner / self.placement.tensor_parallel)
        room = self._engine()["KV cache"] / 10
        return next((tokens for tokens in BATCHED_TOKENS if tokens * each <= room), BATCHED_TOKENS[-1])

    def cpu_cache_bytes(self, model: Dimensions) -> int:
        tokens = self._sampled_length + 64  # vLLM rounds up to blocks, and reserves one
        sequence = model.cached * self._width * tokens
        return max(2 * sequence, min(self.sequences * sequence, CPU_CACHE_BYTES))

    @property
    def _width(self) -> int:
        return 4 if self.placement.precision == "fp32" else 2

    @property
    def _sampled_length(self) -> int:
        return self.prompt_tokens + self.longest_reply

    @property
    def _engine_adapter(self) -> int:
        """The parameters that an engine holds apart from the weights. In fp32 it gets them merged."""
        return self.policy.adapters if self._width == 2 else 0

    @property
    def _engine_weights(self) -> float:
        return self._width * (self.policy.parameters / self.placement.tensor_parallel + self._engine_adapter)

    @property
    def _engine_token(self) -> float:
        """The bytes of cache that a token takes on each of an engine's GPUs."""
        return self._width * self.policy.cached / min(self.placement.tensor_parallel, max(self.policy.key_heads, 1))

    @property
    def _lean(self) -> bool:
        on_one_cpu = self.placement.backend == "embedded" and self._kind == "cpu" and self._width == 4
        return on_one_cpu and self.policy.llama_style and not (self.policy.adapters or self.checkpointed_layers)

    @property
    def _kind(self) -> str:
        return "cpu" if self.placement.device == "cpu" else "other"

    def _share(self, stage: int) -> float:
        """One learner's fraction of whatever ZeRO shards from this stage on."""
        return 1 / self.placement.learners if self.placement.zero_stage >= stage else 1

    def _resident(self) -> Breakdown:
        """What a learner holds between its steps."""
        placement, width = self.placement, self._width
        trained_width = width if placement.zero_stage >= 2 else 4
        offloaded = placement.on_gpus and placement.offload != "none"
        weights_share = 0 if placement.on_gpus and placement.offload == "all" else self._share(3)

        def weights(model: Dimensions) -> float:
            if model.adapters:
                return (width * model.parameters + trained_width * model.adapters) * weights_share
            return trained_width * model.parameters * weights_share

        models = [self.policy, *filter(None, [self.critic])]
        trained = sum(model.trained for model in models) * (not offloaded)
        masters, moments = 4 * (placement.zero_stage > 0), 8 * self.training  # masters exist in evaluation too
        copy = weights(self.policy) * (self.copies_the_policy and not self.policy.adapters)
        return {
            "weights": sum(map(weights, models)),
            "other models": copy + width * weights_share * sum(model.parameters for model in self.frozen),
            "optimizer": trained * (masters + moments) * self._share(1),
            "gradients": 4 * trained * self._share(2) * (placement.zero_stage == 3),  # ZeRO-3 keeps its buffer
            "runtime": RUNTIME[self._kind],
        }

    def _transient(self) -> Breakdown:
        """What a learner holds in addition during an update."""
        placement, model, width = self.placement, self.policy, self._width
        traces = -(-self.minibatch_traces // placement.learners)
        whole = traces * self.response_tokens + -(-traces // self.group_size) * self.prompt_tokens
        tokens = max(self.prompt_tokens + self.response_tokens, min(self.micro_batch_tokens, whole))
        trained, head = model.trained, model.hidden * model.vocabulary
        # Under offload too, ZeRO-2 sums bf16 gradients in an fp32 buffer on the GPU.
        held = placement.zero_stage == 3 or (placement.on_gpus and placement.offload != "none" and width == 4)
        # Autocast's copies of the weights are kept for the backward pass, except in a checkpointed layer.
        cast = width == 2 and placement.zero_stage < 2 and not model.adapters
        copies = model.parameters - model.active * max(self.checkpointed_layers - 1, 0) / model.layers
        chunk, every = CHUNK_BYTES[self._kind], 4 * tokens * model.vocabulary
        logits = 3 * min(chunk, every) + min(KEPT_CHUNKS * chunk, every)
        return {
            "weights": 2 * copies * cast + 2 * width * head * (placement.zero_stage == 3),
            "gradients": 4 * trained * self._share(2) * (not held),
            "activations": self._activations(tokens),
            "logits": logits + 8 * head * (not (model.adapters or self._lean)),
            "buffers": min(BUCKET_BYTES, 8 * trained) * (placement.zero_stage > 0),
        }

    def _activations(self, tokens: int) -> float:
        model, width, on_cuda = self.policy, self._width, self.placement.device.startswith("cuda")
        # Queries and keys are kept before and after the rotation and the gather.
        attention = (4 * model.heads + 4 * model.key_heads) * model.head_size
        stream = width if self.placement.zero_stage >= 2 or model.adapters else 4  # the residual's precision
        if self._lean:
            layer = 4 * (2 * model.hidden + attention * 3 // 4 + 2 * model.inner)
        elif on_cuda and model.llama_style:
            layer = 2 * stream * model.hidden + width * (2 * model.hidden + attention + 3 * model.inner)
        else:  # the stock norms keep their values in fp32
            layer = 4 * 4 * model.hidden + width * (2 * model.hidden + attention + 4 * model.inner)
        if model.adapters and on_cuda:  # each keeps a copy of its input
            layer += width * (5 * model.hidden + model.heads * model.head_size + model.inner)
        checkpointed = self.checkpointed_layers
        kept = tokens * (checkpointed * stream * model.hidden + (max(model.layers - checkpointed, 1) + 1) * layer)
        groups = -(-tokens // (self.prompt_tokens + self.group_size * self.response_tokens))
        if on_cuda:  # in one layer's backward pass, each reply has a copy of its prompt's keys, and their gradients
            replies = min(groups * self.group_size, -(-tokens // max(self.response_tokens, 1)))
            gathered = tokens + replies * self.prompt_tokens
            kept += gathered * width * (6 * model.key_heads + 2 * model.heads) * model.head_size
        if not (model.adapters or model.tower_frozen):  # as if a prompt were all images
            kept += width * groups * self.prompt_tokens * model.tower_activations // (8 if checkpointed else 1)
        return kept

    def _sampler(self) -> Breakdown:
        model, rows = self.policy, self.sequences
        prompts = min(rows + 1, self.most_prompts)  # each row may come to have its own
        tokens = rows * self.longest_reply + prompts * self.prompt_tokens
        copied = model.trained * (self.overlap or self._width == 2)
        return {
            "weights": self._width * copied,
            "KV cache": self._width * model.cached * tokens,
            "logits": 16 * rows * model.vocabulary,  # with their log-softmax and its exponential
        }

    def _engine(self) -> Breakdown:
        parts = {"weights": self._engine_weights, "runtime": 2 * RUNTIME[self._kind]}
        if not self.placement.on_gpus:
            return parts | {"KV cache": self.cpu_cache_bytes(self.policy)}
        left = self.engine_share * (self.placement.capacity or 0) - sum(parts.values())  # vLLM takes all of this
        return parts | {"KV cache": max(self._engine_token * self._sampled_length, left)}


def _sum(*holdings: Breakdown) -> Breakdown:
    names = dict.fromkeys(name for parts in holdings for name in parts)
    return {name: sum(parts.get(name, 0) for parts in holdings) for name in names}
