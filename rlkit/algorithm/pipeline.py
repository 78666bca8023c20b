"""An algorithm's components, and the order in which they apply: shapers, filters, advantage, weighters."""

from dataclasses import dataclass

from rlkit.algorithm import returns
from rlkit.algorithm.credit import Credits, estimate, reweigh
from rlkit.algorithm.objective import ClipRange, PolicyObjective
from rlkit.core import registry
from rlkit.core.context import Context, Limits
from rlkit.core.registry import Component
from rlkit.core.schedule import Schedule
from rlkit.core.settings import AlgorithmSettings
from rlkit.core.trace import Group


@dataclass(frozen=True)
class Algorithm:
    shapers: list[Component]
    filters: list[Component]
    advantage: Component
    weighters: list[Component]
    aggregator: Component
    objective: PolicyObjective
    kl_coef: Schedule

    @classmethod
    def build(cls, settings: AlgorithmSettings, limits: Limits) -> "Algorithm":
        (advantage,) = registry.advantage.build(settings.advantage, "algorithm.advantage", limits)
        (aggregator,) = registry.aggregator.build(settings.aggregator, "algorithm.aggregator", limits)
        (loss,) = registry.loss.build(settings.loss, "algorithm.loss", limits)
        return cls(
            shapers=registry.shaper.build(settings.shapers, "algorithm.shapers", limits),
            filters=registry.filter.build(settings.filters, "algorithm.filters", limits),
            advantage=advantage,
            weighters=registry.weighter.build(settings.weighters, "algorithm.weighters", limits),
            aggregator=aggregator,
            objective=PolicyObjective(loss, ClipRange(settings.clip_low, settings.clip_high)),
            kl_coef=settings.kl.coef,
        )

    @property
    def on_driver(self) -> list[Component]:
        return [*self.shapers, *self.filters, self.advantage, *self.weighters, self.aggregator]

    async def judge(self, group: Group, context: Context) -> str | None:
        """Shape the group's rewards, then return the name of the first filter that drops it, if any does."""
        for shaper in self.shapers:
            rewards = returns.numbers(shaper, await shaper.run(group, context), len(group), "trace")
            for trace, reward in zip(group, rewards, strict=True):
                trace.reward = float(reward)
        for filter in self.filters:
            if not returns.verdict(filter, await filter.run(group, context)):
                return filter.name
        return None

    async def credit(self, groups: list[Group], context: Context) -> Credits:
        credits = await estimate(self.advantage, groups, context)
        for weighter in self.weighters:
            credits = {trace: await reweigh(weighter, trace, given, context) for trace, given in credits.items()}
        return credits
