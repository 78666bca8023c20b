"""An algorithm's components, and the order in which they apply: shapers, filters, replay, advantage, weighters."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rlkit.algorithm import outputs
from rlkit.algorithm.credit import Credits, estimate
from rlkit.algorithm.kl import KlControl
from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.losses import ClipRange
from rlkit.algorithm.objective import CriticObjective, PolicyObjective
from rlkit.algorithm.replay import Replay
from rlkit.algorithm.weighters import reweigh
from rlkit.config import registry
from rlkit.config.components import Component
from rlkit.config.settings import AlgorithmSettings
from rlkit.core.context import Context, Limits
from rlkit.core.state import Stateful
from rlkit.core.trace import Group, Measure, NamedModel, Trace

RewardWeights = Callable[[Trace, Context], dict[str, float]]


class Algorithm:
    def __init__(self, settings: AlgorithmSettings, limits: Limits) -> None:
        self.settings = settings
        (self.advantage,) = registry.advantage.build(settings.advantage, "algorithm.advantage", limits)
        (self.aggregator,) = registry.aggregator.build(settings.aggregator, "algorithm.aggregator", limits)
        (loss,) = registry.loss.build(settings.loss, "algorithm.loss", limits)
        self.shapers = registry.shaper.build(settings.shapers, "algorithm.shapers", limits)
        self.filters = registry.filter.build(settings.filters, "algorithm.filters", limits)
        self.weighters = registry.weighter.build(settings.weighters, "algorithm.weighters", limits)
        self.replay = Replay(settings.replay, str(self.advantage)) if settings.replay.capacity else None
        clip = ClipRange(settings.clip_low, settings.clip_high)
        self.objective = PolicyObjective(loss, clip, settings.kl, settings.mismatch)
        self.critic = CriticObjective(settings.critic.clip) if "values" in self.advantage.traits.needs else None
        self.kl = KlControl(settings.kl)

    @property
    def components(self) -> list[Component]:
        """Those that run on the driver."""
        return [*self.shapers, *self.filters, self.advantage, *self.weighters, self.aggregator]

    @property
    def needs(self) -> list[Measure]:
        """What the estimator and the weighters read of every trace."""
        return [need for part in (self.advantage, *self.weighters) for need in part.traits.needs]

    @property
    def pairs(self) -> bool:
        """Whether its loss compares a chosen reply with a rejected one, each against the reference model."""
        return self.objective.loss.traits.pairs

    @property
    def own_state(self) -> dict[str, Stateful]:
        return {"kl": self.kl, "replay": self.replay} if self.replay else {"kl": self.kl}

    @property
    def whitens_noise(self) -> bool:
        """Whether a KL or a critic's error gives it advantages where the rewards are all the same."""
        kl = self.settings.kl
        return bool(self.critic) or (kl.needs_reference and kl.apply_to == "reward")

    def corrects_mismatch(self, exact_sampler: bool) -> bool:
        if self.settings.mismatch.correction == "auto":
            return not (exact_sampler or self.objective.loss.traits.against_sampler)
        return self.settings.mismatch.correction != "none"

    async def shape_and_filter(self, group: Group, context: Context) -> str | None:
        """Shape and filter the group in place. If no trace is left, it returns the name of the filter that did it."""
        await self._shape(group, context)
        for filter in self.filters:
            keep = outputs.verdicts(filter, await filter.run(group, context), len(group))
            for verdict in keep:
                context.log(f"filter/{filter.name}/flagged_fraction", not verdict)
            if filter.options["enforce"]:
                group[:] = [trace for trace, verdict in zip(group, keep, strict=True) if verdict]
            if not group:
                return filter.name
        return None

    async def top_up(
        self, weights: RewardWeights, models: Mapping[str, NamedModel], groups: list[Group], context: Context
    ) -> list[Group]:
        """The batch with replayed groups added. Their stored scores are weighted and shaped as this step's are."""

        async def renew(group: Group) -> None:
            for trace in group:
                trace.models = models
            if self.settings.replay.recompute:
                for trace in group:
                    trace.weigh({name: weights(trace, context).get(name, 0.0) for name in trace.scores})
                await self._shape(group, context)

        return await self.replay.top_up(groups, context, renew) if self.replay else groups

    async def credit(self, groups: list[Group], context: Context, logprob_scorer: LogprobScorer) -> Credits:
        traces = [trace for group in groups for trace in group]
        await logprob_scorer.fill(traces, [*self.needs, *logprob_scorer.logged])
        await self._penalise(traces, context, logprob_scorer)
        stored = self.replay.stored_credits if self.replay and not self.replay.settings.recompute else {}
        found = stored | await self._estimate([group for group in groups if group[0] not in stored], context)
        credits = {trace: found[trace] for trace in traces}
        if self.replay:
            self.replay.remember(groups, credits, context.step)
        for weighter in self.weighters:
            credits = await reweigh(weighter, credits, context)
        return credits

    async def _shape(self, group: Group, context: Context) -> None:
        for shaper in self.shapers:
            rewards = outputs.numbers(shaper, await shaper.run(group, context), len(group), "trace")
            for trace, reward in zip(group, rewards, strict=True):
                trace.reward = float(reward)

    async def _penalise(self, traces: list[Trace], context: Context, logprob_scorer: LogprobScorer) -> None:
        coef = self.kl.coef(context.progress) if self.settings.kl.apply_to == "reward" else 0
        if coef and traces:
            await logprob_scorer.fill(traces, ["logprobs", "reference_logprobs"])
            context.log("kl/mean", self.kl.mean(traces))
        for trace in traces:
            penalties = trace.spread(coef * self.kl.of(trace) if coef else 0)
            for branch, own in zip(trace.branches, penalties, strict=True):
                branch.measured["kl_penalty"] = own

    async def _estimate(self, groups: list[Group], context: Context) -> Credits:
        """An estimator that does not take the KL penalty token by token sees it in each trace's reward."""
        if self.settings.kl.apply_to == "loss" or "kl_penalty" in self.advantage.traits.needs:
            return await estimate(self.advantage, groups, context)
        seen = {t: replace(t, reward=t.reward - float(np.sum(t.sampled("kl_penalty")))) for g in groups for t in g}
        credits = await estimate(self.advantage, [[seen[trace] for trace in group] for group in groups], context)
        return {trace: credits[copy] for trace, copy in seen.items()}
