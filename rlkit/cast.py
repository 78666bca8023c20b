"""Which model plays which part, and the mistakes in that which would change training in silence."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from rlkit.algorithm.pipeline import Algorithm
from rlkit.cluster.hardware import find_device
from rlkit.cluster.placement import Placement
from rlkit.core.components import Component
from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings
from rlkit.model.classifier import label_index
from rlkit.model.pretrained import Pretrained
from rlkit.model.rounding import LEAST_KEPT, kept_share


@dataclass
class Cast:
    settings: Settings
    algorithm: Algorithm
    components: list[Component]  # all of the run's
    opened: dict[str, Pretrained] = field(default_factory=dict)

    @property
    def training(self) -> bool:
        return self.settings.trainer.steps > 0

    @property
    def askers(self) -> dict[str, Component]:
        """By model, a component that says it will ask that one for something."""
        parts = (
            part for part in self.components if part.traits.get("model") and (self.training or part.kind == "reward")
        )
        return {part.parameters[part.traits["model"]]: part for part in parts}

    @property
    def scorers(self) -> set[str]:
        return {*self.askers, *(["reference"] * (self.training and self.settings.algorithm.kl.needs_reference))}

    @property
    def copies_the_policy(self) -> bool:
        """Whether the learners keep a frozen copy, as the reference."""
        wanted = self.settings.algorithm.kl.needs_reference or "reference" in self.askers
        return self.training and wanted and "reference" not in self.settings.models

    def device(self, name: str, placement: Placement) -> str:
        """Of a model on the driver. Under Ray the GPUs are the workers'."""
        default = "cpu" if placement.backend == "ray" else placement.device
        device = self.settings.models[name].device or default
        return device.replace("auto", "cuda") if placement.imagined else find_device(device, f"models.{name}.device")

    def host(self, name: str, placement: Placement) -> str:
        classifies = name in self.opened and self.opened[name].classifier
        return "driver" if classifies else self.settings.host_of(name, placement.backend)

    def beside_the_policy(self, placement: Placement) -> list[str]:
        """The frozen models that take memory on the learner's device."""
        hosts = {name: self.host(name, placement) for name in self.opened if name != "critic"}
        return [
            name
            for name, host in hosts.items()
            if host == "learners" or (host == "driver" and self.device(name, placement) == placement.device)
        ]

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
        """Those that the config alone shows."""
        defined, actor = self.settings.models, self.settings.actor
        known = {*defined, "policy", "reference", *(["critic"] * bool(self.algorithm.critic))}
        for name, part in self.askers.items():
            if name not in known:
                yield f"The {part.kind} '{part.name}' uses the model '{name}'. Add +models.{name}.path=PATH."
        yield from filter(None, map(self.scoring_refusal, sorted(self.scorers)))
        if self.training and actor != "policy":
            if actor not in defined or actor == "critic":
                yield f"actor: '{actor}' is not a model that can sample. Add +models.{actor}.path=PATH."
            else:
                yield from self._acting_conflicts(actor)
        if self.training and self.algorithm.advantage.traits["distils"] and self.settings.rollout.top_p < 1:
            yield "rollout.top_p: below 1 the sampler's log-probs cannot be compared with a teacher's. Set it to 1."
        if "critic" in defined and (defined["critic"].backend != "local" or defined["critic"].device):
            yield "models.critic: it is trained where the policy is, so it takes only a `path`."
        used = {*self.scorers, actor, *(["critic"] * bool(self.algorithm.critic))}
        # Any plugin may reach for any model.
        if self.training and all(part.is_built_in for part in self.components):
            for name in sorted(defined.keys() - used):
                yield f"models.{name}: nothing uses it. `actor`, an advantage's `teacher` or a reward's `model` would."

    def open(self, placement: Placement, unless_unavailable: Callable[[str], AbstractContextManager[None]]) -> None:
        for name, model in self.settings.models.items():
            asker = self.askers.get(name)
            if model.backend == "vllm" and placement.backend != "ray":
                raise ConfigError(f"models.{name}.backend: a vLLM engine needs a Ray cluster, such as cluster=ray_cpu.")
            if not (self.training or asker) and all(part.is_built_in for part in self.components):
                continue
            if name in self.scorers and (refusal := self.scoring_refusal(name, placement.backend)):
                raise ConfigError(refusal)
            self.device(name, placement)
            with unless_unavailable(f"the model '{name}'"):
                labelled = bool(asker and "label" in asker.parameters)
                kind = labelled if asker and asker.is_built_in else None
                kind = False if name in ("reference", "critic", self.settings.actor) else kind
                self.opened[name] = opened = Pretrained.open(model.path, f"models.{name}.path", classifier=kind)
                if opened.classifier and model.backend != "local":
                    raise ConfigError(f"models.{name}: a sequence classifier must be a local model.")
                if asker and labelled:
                    label_index(opened, asker.parameters["label"])
                if model.url:
                    from rlkit.cluster.endpoint import Endpoint

                    Endpoint(name, model, opened.stop_ids).check(opened.tokenizer)

    def check_against(self, policy: Pretrained, max_length: int, *, images: bool) -> None:
        for name, model in ((name, model) for name, model in self.opened.items() if not model.classifier):
            if images and (self.settings.models[name].url or not model.processor):
                raise ConfigError(
                    f"models.{name}: the tasks have images, which it would not see. Use a local vision-language model."
                )
            ours, theirs = policy.tokenizer.get_vocab(), model.tokenizer.get_vocab()
            if differing := sorted({token for token, _ in ours.items() ^ theirs.items()}):
                raise ConfigError(
                    f"models.{name}: its tokenizer differs from the policy's in {len(differing):,} tokens, such as "
                    f"{differing[0]!r}. Token ids pass between the two, so choose a model with the same tokenizer."
                )
            if model.max_positions and model.max_positions < max_length:
                raise ConfigError(
                    f"models.{name}: it has {model.max_positions} positions, and an episode may come to {max_length} "
                    "tokens. Lower rollout.max_response_tokens or rollout.max_observation_tokens."
                )

    def check_precision(self, policy: Pretrained, placement: Placement) -> None:
        """`auto` must not turn a model that was trained with LoRA back into its base."""
        if self.settings.model.dtype != "auto" or placement.precision != "bf16":
            return
        for model in (policy, *self.with_weights().values()):
            if (kept := kept_share(model.folder)) < LEAST_KEPT:
                raise ConfigError(
                    f"model.dtype: auto is bf16 here, which would keep only {kept:.0%} of what the adapters merged "
                    f"into {model.name} add. Set model.dtype=fp32 to keep it all, or model.dtype=bf16 to accept that."
                )

    def with_weights(self) -> dict[str, Pretrained]:
        return {name: model for name, model in self.opened.items() if not self.settings.models[name].url}

    def rows(self, placement: Placement) -> Iterable[tuple[str, str]]:
        for name, model in self.settings.models.items():
            local = f"local, on {model.device}" if model.device else "local"
            where = model.url or {"engine": "vllm", "learners": "with the learners"}.get(
                self.host(name, placement), local
            )
            yield f"models.{name}", f"{model.path}, {where}" + ", which samples" * (name == self.settings.actor)

    def _acting_conflicts(self, actor: str) -> Iterator[str]:
        model, rollout, advantage = self.settings.models[actor], self.settings.rollout, self.algorithm.advantage
        readers = [part for part in self.algorithm.filters if part.traits["reads_logprobs"]]
        readers += [advantage] if advantage.traits["loss"] == "rl" else []
        if readers and model.url:
            need = f"actor: the {readers[-1].kind} '{readers[-1].name}' needs the log-probs of what '{actor}' samples"
            if not model.logprobs:
                yield f"{need}, and models.{actor}.logprobs is false. Use algorithm=sft."
            elif (rollout.temperature, rollout.top_p) != (1, 1):
                yield f"{need}, which a server reports without rollout.temperature and top_p. Set both to 1."
        if advantage.traits["model"] and advantage.parameters[advantage.traits["model"]] == actor:
            yield f"actor: '{advantage.name}' compares '{actor}' with the actor, which is itself. Set actor=policy."
