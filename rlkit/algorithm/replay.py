"""A store of earlier groups, which stand in for those of a step that have nothing to teach."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from rlkit.algorithm.credit import Credits
from rlkit.config.settings import ReplaySettings
from rlkit.core.context import Context
from rlkit.core.serialization import Stored, deserialize_group, serialize_group
from rlkit.core.trace import Credit, Group, is_flat


class Replay:
    def __init__(self, settings: ReplaySettings, estimator: str) -> None:
        self.settings, self.estimator = settings, estimator
        self._store: list[Stored] = []  # oldest first
        self.stored_credits: Credits = {}  # of the traces drawn for this step

    async def top_up(
        self, groups: list[Group], context: Context, renew: Callable[[Group], Awaitable[None]]
    ) -> list[Group]:
        """The batch, with stored groups in its empty places and then in those of its flat groups, while they last.

        A group whose rewards `renew` leaves flat is dropped from the store.
        """
        self._store = [each for each in self._store if context.step - each["step"] <= self.settings.max_age]
        self.stored_credits = {}
        flat = [index for index, group in enumerate(groups) if is_flat([trace.reward for trace in group])]
        places, batch = [*range(len(groups), context.limits.prompts_per_step), *flat], dict(enumerate(groups))
        (rng,) = context.rng.spawn(1)
        # In a race of exponentials, the order of arrival is a draw by priority without replacement.
        for drawn in sorted(self._store, key=lambda each: rng.exponential() / each["priority"]):
            if not places:
                break
            await renew(group := self._revived(drawn, context.step))
            if is_flat([trace.reward for trace in group]):
                self._store = [each for each in self._store if each is not drawn]
            else:
                batch[places.pop(0)] = group
                context.log("replay/age_mean", group[0].age)
        context.log("replay/fraction", sum(group[0].age > 0 for group in batch.values()) / max(len(batch), 1))
        context.log("replay/stored_groups", len(self._store))
        return list(batch.values())

    def remember(self, groups: list[Group], credits: Credits, step: int) -> None:
        """Store the step's own groups that have variance. The priority is sum |A| x the deviation of their rewards."""
        for group in groups:
            if group[0].age or is_flat(rewards := [trace.reward for trace in group]):
                continue
            if priority := sum(_size(credits[trace]) for trace in group) * float(np.std(rewards, ddof=1)):
                entry: Stored = {"step": step, "priority": priority, **serialize_group(group)}
                self._store.append(entry)
                for trace, own in zip(group, entry["traces"], strict=True):
                    own["credits"] = [dict(vars(credit)) for credit in credits[trace]]
        del self._store[: -self.settings.capacity]

    def state_dict(self) -> dict[str, Any]:
        return {"estimator": self.estimator, "groups": self._store}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another estimator's priorities and advantages are of no use."""
        self._store = state["groups"][-self.settings.capacity :] if state["estimator"] == self.estimator else []

    def _revived(self, entry: Stored, step: int) -> Group:
        group = deserialize_group(entry, age=step - entry["step"])
        for trace, own in zip(group, entry["traces"], strict=True):
            self.stored_credits[trace] = [Credit(**arrays) for arrays in own["credits"]]
        return group


def _size(credits: list[Credit]) -> float:
    """A trace's mean |A|, so that length earns no priority."""
    advantages = np.concatenate([credit.advantages[credit.mask] for credit in credits])
    return float(np.abs(advantages).mean()) if len(advantages) else 0.0
