"""Everything that can be checked and decided before any weights load. A dry run ends here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rlkit.algorithm.combinations import cautions, conflicts
from rlkit.algorithm.description import describe
from rlkit.algorithm.pipeline import Algorithm
from rlkit.cast import Cast
from rlkit.cluster.hardware import cuda_problem
from rlkit.cluster.memory_plan import MemoryPlan
from rlkit.cluster.placement import Placement, place
from rlkit.core.context import Limits
from rlkit.core.errors import ConfigError
from rlkit.core.hub import Unavailable
from rlkit.core.plugins import load_plugins
from rlkit.core.registry import BY_SLOT
from rlkit.core.settings import Settings
from rlkit.fitting import memory_rows, plan_memory, shortfall, sized
from rlkit.model.pretrained import Pretrained
from rlkit.records.terminal import Terminal, quiet_libraries
from rlkit.records.tracking import check_tracking
from rlkit.tasks.auto_reward import with_reward_chosen
from rlkit.tasks.episodes.chat import Rules
from rlkit.tasks.episodes.setting import Setting
from rlkit.tasks.material import Material
from rlkit.tasks.rewards.scoring import Scorer
from rlkit.tasks.splits import Splits
from rlkit.tasks.wording import Wording, asks_for_a_format


@dataclass
class Plan:
    settings: Settings
    limits: Limits
    algorithm: Algorithm
    scorer: Scorer
    material: Material
    setting: Setting
    cast: Cast
    placement: Placement = field(init=False)
    pretrained: Pretrained | None = None  # None only in a dry run that could not fetch it
    rules: Rules = field(init=False)  # set with `pretrained`
    memory: MemoryPlan = field(init=False)  # that too
    chosen_reward: str | None = None  # by the golds, under task.rewards=auto
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @classmethod
    def make(cls, settings: Settings, terminal: Terminal) -> "Plan":
        """Check the config, the data and the model, the quickest checks first."""
        check_tracking(settings.log.wandb)
        load_plugins(settings.plugins)
        for key, names in settings.removed.items():
            for name in names:
                BY_SLOT[key].require(name, key)
        settings, chosen_reward = with_reward_chosen(settings)
        rollout, trainer = settings.rollout, settings.trainer
        limits = Limits(
            trainer.steps,
            trainer.prompts_per_step,
            rollout.group_size,
            rollout.max_prompt_tokens,
            rollout.max_response_tokens,
        )
        algorithm, task = Algorithm.build(settings.algorithm, limits), settings.task
        scorer = Scorer.build(task, limits, terminal.warn)
        rewards = [(reward.component, reward.weight) for reward in scorer.rewards]
        setting = Setting.build(settings, limits)
        cast = Cast(settings, algorithm, [*(part for part, _ in rewards), *setting.components, *algorithm.components])
        reasons = list(conflicts(algorithm, limits, rewards, setting.environment)) if trainer.steps else []
        if reasons := [*reasons, *cast.conflicts()]:
            raise ConfigError("\n".join(reasons))
        wording = Wording(task.system_prompt, task.prompt_template, task.instruction, scorer.instruction)
        material = Material(settings, Splits.build(settings, scorer, limits))
        plan = cls(settings, limits, algorithm, scorer, material, setting, cast, warnings=_cautions(settings))
        plan.chosen_reward = chosen_reward
        if trainer.steps:
            own_samples = settings.actor == "policy"
            plan.warnings += cautions(algorithm, trainer, single_turn=setting.single_turn, own_samples=own_samples)
        plan.placement = place(settings, plan._unless_unavailable)
        if plan.placement.device == "cpu" and settings.cluster.device == "auto":
            plan.warnings += filter(None, [cuda_problem()])
        with quiet_libraries():
            cast.open(plan.placement, plan._unless_unavailable)
            with plan._unless_unavailable("the model's size, its chat template and the prompts' lengths"):
                plan.pretrained = Pretrained.open(
                    settings.model.path,
                    processor_kwargs=settings.model.processor_kwargs,
                    template_kwargs=settings.model.chat_template_kwargs,
                    stop_tokens=settings.model.stop_tokens,
                )
                plan._check_heads()
                cast.check_precision(plan.pretrained, plan.placement)
                plan._fit(plan_memory(cast, plan.placement, plan.pretrained))
                if missing := plan.pretrained.missing_weights():
                    plan.warnings.append(missing)
            for source in material.splits.sources:
                with plan._unless_unavailable("the data's rows"):
                    material.load(source, plan.warnings.append)
            material.check_training_tasks(algorithm.advantage)
            if plan.pretrained:
                plan._render_prompts(plan.pretrained, wording)
                cast.check_against(plan.pretrained, plan.max_length, images=material.most_images > 0)
                plan._plan_memory_for_the_data()
        return plan

    @property
    def exact_sampler(self) -> bool:
        rollout = self.settings.rollout
        return self.placement.exact_sampler and rollout.top_p == 1 and not rollout.max_staleness

    @property
    def max_length(self) -> int:
        """Of any context with its reply."""
        most = self.material.max_length + self.setting.room
        return min(most, (self.pretrained and self.pretrained.max_positions) or most)

    @property
    def models(self) -> dict[str, Pretrained]:
        """Those whose weights are loaded, by config key."""
        return {model.key: model for model in (self.pretrained, *self.cast.with_weights().values()) if model}

    def fingerprints(self) -> dict[str, str]:
        """By config key, of the files that it names. The weights must have been fetched."""
        return self.material.fingerprints() | {key: model.fingerprint() for key, model in self.models.items()}

    @contextmanager
    def _unless_unavailable(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if not self.settings.dry_run:
                raise
            self.unchecked.append(f"{subject}. {error}")

    def _check_heads(self) -> None:
        parallel = self.placement.tensor_parallel
        served = [model for name, model in self.cast.opened.items() if self.cast.host(name, self.placement) == "engine"]
        for model in filter(None, [self.pretrained, *served]):
            heads, key_heads = model.dimensions.heads, model.dimensions.key_heads
            if heads % parallel or (key_heads % parallel and parallel % key_heads):
                raise ConfigError(
                    f"cluster.tensor_parallel: {parallel} does not divide the {heads} attention heads and {key_heads} "
                    f"key heads of {model.name}. Choose a number that does."
                )

    def _fit(self, memory: MemoryPlan) -> str | None:
        """Choose the settings that are `auto`. If it does not fit and is not refused, return the warning."""
        self.memory = sized(memory, self.settings)
        self.placement = self.memory.placement
        problem = shortfall(self.memory, self.settings)
        if problem and self.settings.cluster.check_memory and not self.settings.dry_run:
            raise ConfigError("\n".join(filter(None, [problem, cuda_problem()])))
        return problem

    def _plan_memory_for_the_data(self) -> None:
        """The room for observations counts as prompt, and an evaluation may sample more at once than a step."""
        settings, memory = self.settings, self.memory
        prompt = self.material.longest_prompt + self.setting.room
        if len(self.material.prompts) < len(self.material.splits.sources):  # a dry run could not read them all
            prompt = settings.rollout.max_prompt_tokens + self.setting.room
        if positions := self.pretrained and self.pretrained.max_positions:
            prompt = min(prompt, positions - memory.response_tokens)
        evaluated = max(map(len, self.material.evaluation_sets().values()), default=0)
        samples = max(memory.most_samples, evaluated * settings.eval.samples)
        prompts = max(memory.most_prompts, evaluated) if self.setting.single_turn else samples
        memory = replace(memory, prompt_tokens=max(1, prompt), most_samples=samples, most_prompts=prompts)
        self.warnings += filter(None, [self._fit(memory)])

    def _render_prompts(self, pretrained: Pretrained, wording: Wording) -> None:
        if pretrained.processor:
            pretrained.processor.check()
        elif self.settings.model.processor_kwargs:
            self.warnings.append(f"model.processor_kwargs has no effect, since {pretrained.name} sees no pictures.")
        readers = [part for part in self.cast.components if "image_attention" in part.traits.get("needs", ())]
        if readers and not self.material.most_images:
            self.warnings.append(f"No task has a picture, so the {readers[0].kind} '{readers[0].name}' has no effect.")
        self.rules = self.setting.rules(pretrained.tokenizer, wording, pretrained.max_positions, pretrained.processor)
        if self.rules.renderer.raw and not self.settings.task.raw_prompts:
            self.warnings.append("The tokenizer has no chat template, so the prompts go to the model as raw text.")
        self.material.render(self.rules.renderer, pretrained.max_positions, self.warnings.append)
        self.material.check_vocabulary(self.rules.renderer, pretrained.config.vocab_size)
        self.warnings += filter(None, [self._unasked_marker()])
        if pretrained.max_positions and self.material.max_length > pretrained.max_positions:
            raise ConfigError(
                f"A prompt and its response may come to {self.material.max_length} tokens, and the model has "
                f"{pretrained.max_positions} positions. Lower rollout.max_response_tokens, eval.max_response_tokens "
                "or rollout.max_prompt_tokens."
            )

    def _unasked_marker(self) -> str | None:
        prompts = [prompt for sample in self.material.samples.values() for prompt in sample]
        if "math" not in self.settings.task.rewards or any(
            p.task.options or asks_for_a_format(p.text) for p in prompts
        ):
            return None
        return (
            (
                "The reward 'math' pays only a marked final answer, and the prompts ask for none. Ask for \\boxed{} or "
                '"Answer: " in task.instruction, or set task.rewards=last_number.'
            )
            if prompts
            else None
        )

    def show(self, terminal: Terminal) -> None:
        terminal.say("Plan", "bold")
        terminal.table([(label, text) for label, text in self._rows() if text])
        for warning in self.warnings:
            terminal.warn(warning)
        for subject in self.unchecked:
            terminal.say(f"Could not check {subject}", "yellow")

    def _rows(self) -> Iterator[tuple[str, str]]:
        settings, algorithm = self.settings, self.algorithm
        rollout, trainer = settings.rollout, settings.trainer
        size = f", {self.pretrained.dimensions.parameters:,} parameters" if self.pretrained else ""
        template = "".join(f", {key}={value}" for key, value in settings.model.chat_template_kwargs.items())
        yield "model", f"{settings.model.path}{size}, {self.placement.precision}{template}"
        if settings.model.lora.rank and trainer.steps:
            adapters = f", {self.memory.policy.adapters:,} trained parameters" if self.pretrained else ""
            yield "LoRA", f"rank {settings.model.lora.rank}{adapters}"
        if self.pretrained and self.pretrained.processor:
            frozen = settings.model.freeze_vision or settings.model.lora.rank or not trainer.steps
            options = "".join(f", {key}={value}" for key, value in settings.model.processor_kwargs.items())
            yield (
                "vision",
                f"{self.pretrained.dimensions.tower:,} parameters, {'frozen' if frozen else 'trained'}{options}",
            )
        yield from self.cast.rows(self.placement)
        yield "cluster", self.placement.description
        yield from memory_rows(self.memory) if self.pretrained else ()
        yield from self.material.rows()
        if not self.setting.single_turn:
            yield "episodes", f"{self.setting.environment}, up to {rollout.max_turns} turns"
            style = f", in the {self.rules.toolbox.format} format" if self.pretrained and self.setting.tools else ""
            yield "tools", ", ".join(str(tool.component) for tool in self.setting.tools.values()) + style
        rewards = ", ".join(f"{reward.component} x {reward.weight}" for reward in self.scorer.rewards)
        yield (
            "rewards",
            rewards + (f" ({self.chosen_reward} was chosen to suit the answers)" if self.chosen_reward else ""),
        )
        if not trainer.steps:
            return
        yield from describe(algorithm, self.exact_sampler)
        yield (
            "rollout",
            (
                f"{trainer.prompts_per_step} prompts x {rollout.group_size} samples, "
                f"temperature {rollout.temperature:g}, "
                f"up to {rollout.max_prompt_tokens} + {rollout.max_response_tokens} tokens"
                + f", staleness up to {rollout.max_staleness}"
                * (rollout.max_staleness > 0)
            ),
        )
        updates = trainer.minibatches * trainer.epochs
        warmup = f" after {trainer.warmup_steps} warm-up steps" if trainer.warmup_steps else ""
        yield (
            "training",
            (
                f"{trainer.steps} steps of {updates} update{'s' * (updates > 1)}, "
                f"lr {trainer.lr:g} {trainer.lr_schedule}{warmup}"
            ),
        )


def _cautions(settings: Settings) -> list[str]:
    """Settings that are allowed, but may not do what was meant."""
    trainer, found = settings.trainer, []
    if settings.task.eval and settings.eval.samples > 1 and settings.eval.temperature == 0:
        found.append("With eval.temperature=0 all of eval.samples are the same, so pass@k and majority@k say nothing.")
    if not trainer.steps:
        return found
    if settings.rollout.top_p < 1:
        found.append(
            "With rollout.top_p below 1 some tokens are never sampled, which no correction of the loss makes up for: "
            "the gradient is biased, and sampler/logprob_gap shows by how much the two distributions differ."
        )
    if settings.rollout.max_staleness > 1 and not settings.rollout.pause_for_updates:
        found.append("Without rollout.pause_for_updates, a rollout.max_staleness above 1 is no faster than 1.")
    if settings.rollout.max_staleness and settings.algorithm.mismatch.correction == "none":
        found.append("With algorithm.mismatch.correction=none, stale samples are trained on as if they were fresh.")
    if trainer.lr == 0:
        found.append("trainer.lr is 0, so no weight will change.")
    if trainer.warmup_steps > trainer.steps:
        found.append("trainer.warmup_steps is above trainer.steps, so the run never reaches trainer.lr.")
    return found
