"""Settings that cannot work together, or that may not do what was meant."""

from collections.abc import Iterator

from rlkit.algorithm.kl import MAX_ERROR
from rlkit.algorithm.pipeline import Algorithm
from rlkit.config.components import Component
from rlkit.config.settings import Settings
from rlkit.core.context import Limits
from rlkit.rewards.running import Reward


def conflicts(algorithm: Algorithm, limits: Limits, rewards: list[Reward], environment: Component) -> Iterator[str]:
    """The reason for each."""
    settings = algorithm.settings
    advantage, loss, kl = algorithm.advantage, algorithm.objective.loss, settings.kl
    if advantage.traits.nonnegative:
        need = f"algorithm.advantage: '{advantage.name}' needs rewards of 0 or more, and"
        for shaper in algorithm.shapers:
            if shaper.can_be_negative:
                yield f"{need} the shaper '{shaper.name}' can go below. Take it out of algorithm.shapers."
        if kl.needs_reference and kl.apply_to == "reward":
            yield f"{need} a KL in the reward can go below. Set algorithm.kl.apply_to=loss."
        for reward in rewards:
            if min(reward.weight.values) < 0:
                yield f"{need} task.rewards.{reward.name} has a negative weight."
            elif reward.component.can_be_negative and any(reward.weight.values):
                yield f"{need} the reward '{reward.name}' can go below. Take it out of task.rewards."
    if (advantage.traits.sequential or algorithm.critic) and environment.traits.forks:
        yield (
            f"algorithm.advantage: '{advantage.name}' needs an episode without forks, and the environment "
            f"'{environment.name}' forks. Use an estimator that gives a trace one advantage, such as grpo."
        )
    if advantage.traits.distils and kl.needs_reference and kl.apply_to == "reward":
        yield f"algorithm.kl.apply_to: '{advantage.name}' does not read the reward. Set it to loss."
    if advantage.traits.distils and settings.replay.capacity:
        yield f"algorithm.replay.capacity: replay picks by reward, which '{advantage.name}' does not read. Set it to 0."
    if advantage.traits.rescales and kl.needs_reference and kl.apply_to == "reward":
        yield (
            f"algorithm.kl.apply_to: '{advantage.name}' standardises each part of the reward, so algorithm.kl.coef "
            "would have no effect. Set it to loss."
        )
    if loss.traits.against_sampler and settings.mismatch.correction in ("cap", "band"):
        yield (
            f"algorithm.mismatch.correction: the ratio of the loss '{loss.name}' is already against the sampler, so "
            "this would correct for it twice. Leave it at auto."
        )
    for part in algorithm.weighters:
        if "values" in part.traits.needs and not algorithm.critic:
            yield f"algorithm.weighters: '{part.name}' needs values, and '{advantage.name}' trains no critic."
    for part in (advantage, *algorithm.weighters):
        if "reference_logprobs" in part.traits.needs and not kl.needs_reference:
            yield f"The {part.kind} '{part.name}' needs the reference model, which algorithm.kl.coef=0 does not load."
    if settings.critic.warmup_steps and not algorithm.critic:
        yield f"algorithm.critic.warmup_steps: the advantage '{advantage.name}' has no critic to warm up. Set it to 0."
    if settings.replay.capacity and limits.group_size < 2:
        yield "algorithm.replay.capacity: replay keeps groups whose rewards differ. Raise rollout.group_size."
    if kl.target and kl.horizon <= (least := MAX_ERROR * limits.prompts_per_step * limits.group_size):
        yield f"algorithm.kl.horizon: one step would take the coefficient to 0 or below. Raise it above {least:g}."


def data_conflicts(settings: Settings, algorithm: Algorithm) -> Iterator[str]:
    """Learning from a data set has no samples and no rewards, and a loss on pairs needs a data set's."""
    advantage, loss, trainer = algorithm.advantage, algorithm.objective.loss, settings.trainer
    if advantage.traits.pairs != loss.traits.pairs:
        on_pairs, other = (advantage, loss) if advantage.traits.pairs else (loss, advantage)
        yield f"The {on_pairs.kind} '{on_pairs.name}' is for pairs, and '{other.name}' is not. Use algorithm=dpo."
    if not settings.learns_from_data:
        if loss.traits.pairs:
            yield f"actor: the loss '{loss.name}' trains on a data set's pairs. Set actor=data."
        return
    if advantage.traits.loss != "ce" and not advantage.traits.pairs:
        yield f"actor: the advantage '{advantage.name}' needs sampled replies. Set actor=policy, or use algorithm=sft."
    if loss.traits.pairs and algorithm.aggregator.name != "sequence_mean":
        yield f"algorithm.aggregator: the loss '{loss.name}' is a mean over pairs, so leave it at sequence_mean."
    own = settings.algorithm
    of_sampling = {
        "algorithm.shapers": own.shapers,
        "algorithm.filters": own.filters,
        "algorithm.weighters": own.weighters,
        "algorithm.replay.capacity": own.replay.capacity,
        "algorithm.kl.coef": own.kl.needs_reference,
        "algorithm.entropy.coef": any(own.entropy.coef.values),
        "algorithm.mismatch.correction": own.mismatch.correction in ("cap", "band"),
        "algorithm.critic.warmup_steps": own.critic.warmup_steps,
        "rollout.temperature": settings.rollout.temperature != 1,
        "rollout.max_staleness": settings.rollout.max_staleness,
    }
    for key in (key for key, is_set in of_sampling.items() if is_set):
        hint = " DPO's beta is algorithm.loss.dpo.beta." if key == "algorithm.kl.coef" and loss.traits.pairs else ""
        yield f"{key}: it applies to sampled replies, and this run trains on the data's own. Remove it.{hint}"
    if trainer.epochs > 1:
        yield (
            "trainer.epochs: it repeats each batch, and does not count passes over the data. One pass takes "
            "rows / trainer.prompts_per_step steps, so raise trainer.steps instead."
        )
    if trainer.minibatches > trainer.prompts_per_step:
        yield f"trainer.minibatches: a step has only {trainer.prompts_per_step} rows (trainer.prompts_per_step)."


def cautions(settings: Settings, algorithm: Algorithm, *, single_turn: bool) -> Iterator[str]:
    """Settings that are allowed, but may not do what was meant."""
    trainer, rollout = settings.trainer, settings.rollout
    if settings.task.eval and settings.eval.samples > 1 and settings.eval.temperature == 0:
        yield "With eval.temperature=0 all of eval.samples are the same, so pass@k and majority@k say nothing."
    train = settings.task.train
    if len(train) > 1 and any(source.overrides for source in train.values()):
        for name in (name for name in settings.task.eval if name not in train):
            yield (
                f"task.eval: the set '{name}' is named after no training source, so it has none of their own rewards, "
                f"prompts or tools. To evaluate a source's task, name the set as that is: {', '.join(train)}."
            )
    if not trainer.steps:
        return
    if trainer.lr == 0:
        yield "trainer.lr is 0, so no weight will change."
    if trainer.warmup_steps > trainer.steps:
        yield "trainer.warmup_steps is above trainer.steps, so the run never reaches trainer.lr."
    if settings.learns_from_data:
        return
    if rollout.top_p < 1:
        yield (
            "With rollout.top_p below 1 some tokens are never sampled, which no correction of the loss makes up for: "
            "the gradient is biased, and sampler/logprob_gap shows by how much the two distributions differ."
        )
    if rollout.max_staleness > 1 and not rollout.pause_for_updates:
        yield "Without rollout.pause_for_updates, a rollout.max_staleness above 1 is no faster than 1."
    if rollout.max_staleness and settings.algorithm.mismatch.correction == "none":
        yield "With algorithm.mismatch.correction=none, stale samples are trained on as if they were fresh."
    advantage, loss, own_samples = algorithm.advantage, algorithm.objective.loss, settings.actor == "policy"
    if advantage.traits.observes and single_turn:
        yield f"The task has no tools or observations for '{advantage.name}' to learn from, so it is plain GRPO."
    if advantage.traits.loss == "ce":
        if settings.algorithm.kl.needs_reference or any(settings.algorithm.entropy.coef.values):
            yield f"The KL and the entropy bonus are part of the RL term, which '{advantage.name}' does not train."
        if own_samples and not (algorithm.filters or algorithm.weighters):
            yield f"With '{advantage.name}' and no filter, the policy imitates itself. Set `actor` to a teacher."
    elif loss.arity == 1:
        yield f"The loss '{loss.name}' takes no clip range, so algorithm.clip_low and clip_high have no effect."
    elif trainer.minibatches * trainer.epochs == 1 and own_samples and not algorithm.replay:
        yield (
            "With one update for each rollout the ratio is always 1, so the clip range cannot bind. "
            "Raise trainer.minibatches or trainer.epochs for it to matter."
        )
    if settings.algorithm.critic.warmup_steps >= trainer.steps:
        yield "algorithm.critic.warmup_steps takes up all of trainer.steps, so the policy will not change."
