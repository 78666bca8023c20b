"""The models of one learner process: the policy, a critic if there is one, and those that only score."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from rlkit.core.protocols import Chunks, Detail, ModelName, Outcome, Sample, Trained, Update
from rlkit.core.state import Snapshot
from rlkit.core.trace import Floats
from rlkit.model.critic import Critic
from rlkit.model.engine import Engine, LocalEngine
from rlkit.model.layers import checkpoint_activations
from rlkit.model.learner import Learner
from rlkit.model.loading import frozen_copy, load_policy
from rlkit.model.lora import adapters_off
from rlkit.model.policy import Policy
from rlkit.model.shards import INDEX, read_shards, write_shards
from rlkit.model.spec import PolicySpec


class Host(Protocol):
    """What runs the models. All ranks make the same calls."""

    casts: bool  # its engines keep their own fp32 copy of the weights

    @property
    def shard(self) -> Callable[[nn.Module], None] | None:
        """Leaves this rank only its part of a module's weights."""

    def engine(self, policy: Policy) -> Engine: ...

    def serve(self, frozen: Policy) -> None:
        """Make a sharded model callable."""


class LocalHost:
    casts, shard = False, None

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec

    def engine(self, policy: Policy) -> Engine:
        return LocalEngine(policy, self.spec)

    def serve(self, frozen: Policy) -> None:
        """It is whole, so it needs nothing."""


class Learners:
    def __init__(self, spec: PolicySpec, device: torch.device, host: Host) -> None:
        self.notes: list[str] = []

        def loaded(source: PolicySpec, kind: Callable[[Policy], Policy] = lambda policy: policy) -> Policy:
            alone = isinstance(host, LocalHost)
            policy, notes = load_policy(source, device, kind=kind, cast=host.casts, shard=host.shard, alone=alone)
            self.notes += [note for note in notes if note not in self.notes]
            if source.frozen:
                host.serve(policy)
            return policy

        policy, sizes = loaded(spec), (spec.micro_batch_tokens, spec.peak_tflops)
        copied = spec.with_reference and not spec.lora
        reference = (loaded(spec.as_frozen()) if host.shard else frozen_copy(policy)) if copied else None
        self.policy = Learner(policy, reference, host.engine(policy), spec.objective, *sizes)
        if spec.with_reference and spec.lora:
            self.policy.reference = self._without_adapters
        self.by_name: dict[Trained, Learner] = {"policy": self.policy}
        if spec.critic:
            own = replace(spec, folder=spec.critic_folder, key="models.critic.path") if spec.critic_folder else spec
            critic = loaded(own, Critic)
            self.by_name["critic"] = Learner(critic, None, host.engine(critic), spec.critic, *sizes)
        self.scorers = {name: loaded(own) for name, own in spec.scorers.items()}

    def resize(self, chunks: Chunks) -> None:
        for learner in self.by_name.values():
            learner.micro_batch_tokens = chunks.micro_batch_tokens
            if chunks.checkpoint_all_layers:
                learner.policy.lean = None  # which goes round the layers' modules
                checkpoint_activations(learner.policy.model, learner.policy.dimensions.layers)

    def score(self, model: ModelName, samples: list[Sample], detail: Detail, sizes: Sequence[int] = ()) -> list[Floats]:
        if frozen := self.scorers.get(model):  # in micro-batches of its own layout
            return replace(self.policy, policy=frozen, reference=frozen).score("reference", samples, detail, sizes)
        return self.by_name["critic" if model == "critic" else "policy"].score(model, samples, detail, sizes)

    def update(self, update: Update, sizes: Sequence[int] = ()) -> Outcome:
        return self.by_name[update.model].update(update, sizes)

    def save(self, folder: Path, *, weights_only: bool) -> None:
        write_shards(folder, self.policy.policy, self.policy.engine, weights_only=weights_only)
        if weights_only:
            return
        if self.policy.engine.rank == 0:
            Snapshot.of(self.policy.objective.stateful).write(folder, "loss")
        if critic := self.by_name.get("critic"):
            (folder / "critic").mkdir(exist_ok=True)
            write_shards(folder / "critic", critic.policy, critic.engine, weights_only=False)

    def restore(self, folder: Path) -> None:
        """A critic that the checkpoint lacks, since the algorithm has been changed, stays new."""
        read_shards(folder, self.policy.policy, self.policy.engine)
        Snapshot.read(folder, "loss").load_into(self.policy.objective.stateful)
        if (critic := self.by_name.get("critic")) and (folder / "critic" / INDEX).exists():
            read_shards(folder / "critic", critic.policy, critic.engine)

    def _without_adapters(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        with adapters_off(self.policy.policy.model):
            return self.policy.engine.forward(samples)
