"""An algorithm in a few rows of the plan."""

from collections.abc import Iterator

from rlkit.algorithm.pipeline import Algorithm


def describe(algorithm: Algorithm, exact_sampler: bool) -> Iterator[tuple[str, str]]:
    settings, objective = algorithm.settings, algorithm.objective
    kl, mismatch, replay, critic = settings.kl, settings.mismatch, settings.replay, settings.critic
    yield "shapers", ", ".join(map(str, algorithm.shapers))
    yield "filters", ", ".join(map(str, algorithm.filters))
    if algorithm.replay:
        advantages = "recomputed" if replay.recompute else "stored"
        yield "replay", f"{replay.capacity} groups, for up to {replay.max_age} steps, with {advantages} advantages"
    yield "advantage", ", ".join(map(str, [algorithm.advantage, *algorithm.weighters]))
    if algorithm.critic:
        alone = f", alone for {critic.warmup_steps} steps" if critic.warmup_steps else ""
        yield "critic", f"a second copy of the model, lr {critic.lr:g}{alone}"
    clip = f", clip {objective.clip.low:g} / {objective.clip.high:g}" if objective.loss.arity > 1 else ""
    bonus = f", entropy bonus {settings.entropy.coef}" if any(settings.entropy.coef.values) else ""
    loss = "cross-entropy" if algorithm.advantage.traits["loss"] == "ce" else f"{objective.loss}{clip}"
    yield "loss", f"{loss}, {algorithm.aggregator}{bonus}{'' if kl.needs_reference else ', no KL'}"
    if kl.needs_reference:
        adapting = f", adapting to a KL of {kl.target:g}" if kl.target else ""
        yield "KL", f"{'ratio x ' * kl.by_ratio}{kl.estimator} in the {kl.apply_to}, coefficient {kl.coef}{adapting}"
    if algorithm.corrects_mismatch(exact_sampler):
        bound = f"0 outside {list(mismatch.band)}" if mismatch.correction == "band" else f"capped at {mismatch.cap:g}"
        yield "mismatch", f"each {mismatch.level} is weighed by learner / sampler, {bound}"
