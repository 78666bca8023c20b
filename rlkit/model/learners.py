"""The models that one process trains: the policy, and a critic if there is one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from rlkit.core.protocols import ModelName, Outcome, Sample, Trained, Update
from rlkit.core.state import Snapshot
from rlkit.core.trace import Floats
from rlkit.model.critic import Critic
from rlkit.model.engine import Engine
from rlkit.model.learner import Learner
from rlkit.model.loading import frozen_copy, load_policy
from rlkit.model.policy import Policy
from rlkit.model.shards import INDEX, read_shards, write_shards
from rlkit.model.spec import PolicySpec


class Learners:
    def __init__(
        self, spec: PolicySpec, device: torch.device, make_engine: Callable[[Policy], Engine], *, cast: bool = False
    ) -> None:
        """With `cast` the parameters take the arithmetic's precision, for an engine that keeps its own fp32 copy."""

        def loaded(source: PolicySpec, kind: Callable[[Policy], Policy] = lambda policy: policy) -> Policy:
            policy, self.note = load_policy(source, device)
            policy = kind(policy)
            for parameter in policy.parameters() if cast else ():  # not the buffers: rotary frequencies need fp32
                parameter.data = parameter.data.to(policy.dtype)
            return policy

        policy, budget = loaded(spec), spec.micro_batch_tokens
        reference = frozen_copy(policy) if spec.with_reference else None
        self.policy = Learner(policy, reference, make_engine(policy), spec.objective, budget)
        self.by_name: dict[Trained, Learner] = {"policy": self.policy}
        if spec.critic:
            own = replace(spec, folder=spec.critic_folder, key="models.critic.path") if spec.critic_folder else spec
            critic = loaded(own, Critic)
            self.by_name["critic"] = Learner(critic, None, make_engine(critic), spec.critic, budget)

    def resize(self, micro_batch_tokens: int) -> None:
        for learner in self.by_name.values():
            learner.micro_batch_tokens = micro_batch_tokens

    def score(self, model: ModelName, samples: list[Sample], with_entropy: bool) -> list[Floats]:
        return self.by_name["critic" if model == "critic" else "policy"].score(model, samples, with_entropy)

    def update(self, update: Update) -> Outcome:
        return self.by_name[update.model].update(update)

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
