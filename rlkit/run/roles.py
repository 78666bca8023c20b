"""Which model has which role, and the mistakes there that would change training without an error."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlkit.algorithm.pipeline import Algorithm
from rlkit.config.components import Component
from rlkit.config.settings import Settings


@dataclass(frozen=True)
class ModelRoles:
    """As far as the config shows them."""

    settings: Settings
    algorithm: Algorithm
    components: list[Component]  # all of the run's

    @property
    def training(self) -> bool:
        return self.settings.trainer.steps > 0

    @property
    def model_users(self) -> dict[str, Component]:
        """By model, a component that says it will ask that one for something."""
        used = (part for part in self.components if self.training or part.kind == "reward")
        return {part.model: part for part in used if part.model}

    @property
    def judges(self) -> set[str]:
        """The models that are asked in text."""
        return {part.model for part in self.components if part.model in self.model_users and part.traits.chats}

    @property
    def scorers(self) -> set[str]:
        """The models that are asked to score."""
        if self.algorithm.pairs or (self.training and self.settings.algorithm.kl.needs_reference):
            return {*self.model_users, "reference"} - self.judges
        return set(self.model_users) - self.judges

    @property
    def has_plugins(self) -> bool:
        """A plugin may ask any model for something, without saying so."""
        return not all(part.is_built_in for part in self.components)

    @property
    def copies_the_policy(self) -> bool:
        """Whether the learners keep a frozen copy, as the reference."""
        return (
            (self.training or self.algorithm.pairs)
            and "reference" in self.scorers
            and "reference" not in self.settings.models
        )

    def scoring_refusal(self, name: str, backend: str = "embedded") -> str | None:
        model, temperature = self.settings.models.get(name), self.settings.rollout.temperature
        if not model or self.settings.host_of(name, backend) in ("driver", "learners"):
            return None
        if not model.logprobs:
            return f"models.{name}: its log-probs are needed, and models.{name}.logprobs is false."
        if temperature != 1:
            return (
                f"models.{name}: vLLM scores at a temperature of 1, and rollout.temperature is {temperature:g}, so "
                "their log-probs cannot be compared. Set that to 1, or use a local model (with a `device`, if it also "
                "samples on Ray)."
            )
        return None

    def conflicts(self) -> Iterator[str]:
        defined, actor = self.settings.models, self.settings.actor
        trained = {"policy", "critic"} if self.algorithm.critic else {"policy"}
        for name, part in self.model_users.items():
            if name not in {*defined, *trained, "reference"}:
                yield f"The {part.kind} '{part.name}' uses the model '{name}'. Add +models.{name}.path=PATH."
        scoring = {part.model for part in self.components if not part.traits.chats}
        for name in sorted(self.judges & {"policy", "reference", "critic", actor, *scoring}):
            yield f"The model '{name}' cannot also be a judge. Give the judge a name of its own under `models`."
        for name in sorted(name for name, model in defined.items() if not model.path and name not in self.judges):
            yield f"models.{name}.path: has no value. Only a judge does without one, since it needs no tokenizer."
        yield from filter(None, map(self.scoring_refusal, sorted(self.scorers)))
        if self.training and actor != "policy" and not self.settings.learns_from_data:
            if actor not in defined or actor == "critic":
                yield f"actor: '{actor}' is not a model that can sample. Add +models.{actor}.path=PATH."
            else:
                yield from self._acting_conflicts(actor)
        if self.training and self.algorithm.advantage.traits.distils and self.settings.rollout.top_p < 1:
            yield "rollout.top_p: below 1 the sampler's log-probs cannot be compared with a teacher's. Set it to 1."
        if "critic" in defined and (defined["critic"].backend != "local" or defined["critic"].device):
            yield "models.critic: it is trained where the policy is, so it takes only a `path`."
        if self.training and not self.has_plugins:
            for name in sorted(defined.keys() - {*self.scorers, *self.judges, *trained, actor}):
                yield f"models.{name}: nothing uses it. `actor`, an advantage's `teacher` or a reward's `model` would."

    def _acting_conflicts(self, actor: str) -> Iterator[str]:
        model, rollout, advantage = self.settings.models[actor], self.settings.rollout, self.algorithm.advantage
        readers = [part for part in self.algorithm.filters if part.traits.reads_logprobs]
        readers += [advantage] if advantage.traits.loss == "rl" else []
        if readers and model.url:
            need = f"actor: the {readers[-1].kind} '{readers[-1].name}' needs the log-probs of what '{actor}' samples"
            if not model.logprobs:
                yield f"{need}, and models.{actor}.logprobs is false. Use algorithm=sft."
            elif (rollout.temperature, rollout.top_p) != (1, 1):
                yield f"{need}, which a server reports without rollout.temperature and top_p. Set both to 1."
        if advantage.model == actor:
            yield f"actor: '{advantage.name}' compares '{actor}' with the actor, which is itself. Set actor=policy."
