"""A step's rollout between its last verdict and its training, as a checkpoint holds it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlkit.core.context import TOKENS_USED, Context
from rlkit.core.serialization import deserialize_group, serialize_group
from rlkit.core.trace import NamedModel, Rollout
from rlkit.rollout.launch_order import Launch
from rlkit.rollout.order import Key


@dataclass(frozen=True)
class FinishedRollout:
    rollout: Rollout
    launched_at: list[int]  # for each sampled group, the step that was under way
    prompts: list[Key]
    logged: dict[str, list[float]]

    @classmethod
    def of(cls, used: list[Launch], surplus: list[Launch], *, skips_solved: bool) -> Self:
        """Of the surplus only the cost is kept, so that no other metric depends on how far it got."""
        logged: dict[str, list[float]] = {
            "rollout/overlong_prompts": [sum(launch.draw.overlong for launch in used)],
            "time/surplus_tokens": [sum(launch.play.sampled.tokens for launch in surplus)],
        }
        if skips_solved:
            logged["rollout/solved_prompts"] = [sum(launch.draw.solved for launch in used)]
        for launch in used:
            for name, values in launch.play.context.logged.items():
                logged.setdefault(name, []).extend(values)
        for launch in surplus:
            for name, values in launch.play.context.logged.items():
                if name.endswith(f"/{TOKENS_USED}"):  # a judge has been paid for them too
                    logged.setdefault(f"time/surplus/{name}", []).extend(values)
        rollout = Rollout(
            sampled=[launch.play.traces for launch in used],
            kept=[launch.kept for launch in used if not launch.dropped_by],
            dropped=Counter(launch.dropped_by for launch in used if launch.dropped_by),
            refills=(len(used) - 1) // used[0].play.context.limits.prompts_per_step,
        )
        return cls(rollout, [launch.at for launch in used], [launch.draw.key for launch in used], logged)

    def for_training(self, context: Context) -> Rollout:
        for name, values in self.logged.items():
            context.logged.setdefault(name, []).extend(values)
        for group, at in zip(self.rollout.sampled, self.launched_at, strict=True):
            for trace in group:
                trace.staleness = context.step - at
        return self.rollout

    def state_dict(self) -> dict[str, Any]:
        rollout = self.rollout
        places = {trace: [g, place] for g, group in enumerate(rollout.sampled) for place, trace in enumerate(group)}
        return {
            "at": self.launched_at,
            "sampled": [serialize_group(group) for group in rollout.sampled],
            "kept": [[places[trace] for trace in group] for group in rollout.kept],
            "dropped": dict(rollout.dropped),
            "refills": rollout.refills,
            "prompts": self.prompts,
            "logged": self.logged,
        }

    @classmethod
    def restored(cls, state: dict[str, Any], models: Mapping[str, NamedModel]) -> Self:
        sampled = [deserialize_group(group, models=models) for group in state["sampled"]]
        kept = [[sampled[group][place] for group, place in places] for places in state["kept"]]
        rollout = Rollout(sampled, kept, Counter(state["dropped"]), state["refills"])
        launched_at = np.broadcast_to(state["at"], len(sampled)).tolist()  # it may be one step for all
        return cls(rollout, launched_at, state["prompts"], state["logged"])
