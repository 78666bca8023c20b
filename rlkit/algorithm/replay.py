"""A store of earlier groups, which stand in for those of a step that have nothing to teach."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from rlkit.algorithm.credit import Credits
from rlkit.core.context import Context
from rlkit.core.settings import ReplaySettings
from rlkit.core.trace import Branch, Credit, Group, Task, Trace, is_flat

Stored = dict[str, Any]  # plain data, so that a checkpoint holds exactly what an unbroken run does
_TRACE = (
    "prompt",
    "messages",
    "response",
    "stop",
    "actor",
    "scores",
    "correctness",
    "reward",
    "weights",
    "info",
    "turns",
    "forked_tokens",
)
_BRANCH = ("tokens", "mask", "roles", "logprobs", "observed")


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
        for stored in sorted(self._store, key=lambda each: rng.exponential() / each["priority"]):
            if not places:
                break
            await renew(group := self._revived(stored, context.step))
            if is_flat([trace.reward for trace in group]):
                self._store = [each for each in self._store if each is not stored]
            else:
                batch[places.pop(0)] = group
                context.log("replay/age_mean", group[0].age)
        context.log("replay/fraction", sum(group[0].age > 0 for group in batch.values()) / max(len(batch), 1))
        context.log("replay/stored_groups", len(self._store))
        return list(batch.values())

    def remember(self, groups: list[Group], credits: Credits, step: int) -> None:
        """The step's own groups that have variance, with a priority of sum |A| x the deviation of their rewards."""
        for group in groups:
            if group[0].age or is_flat(rewards := [trace.reward for trace in group]):
                continue
            if priority := sum(_size(credits[trace]) for trace in group) * float(np.std(rewards, ddof=1)):
                traces, asked = [_stored(trace, credits[trace]) for trace in group], _plain(vars(group[0].task))
                self._store.append({"step": step, "priority": priority, "task": asked, "traces": traces})
        del self._store[: -self.settings.capacity]

    def state_dict(self) -> dict[str, Any]:
        return {"estimator": self.estimator, "groups": self._store}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another estimator's priorities and advantages are of no use."""
        self._store = state["groups"][-self.settings.capacity :] if state["estimator"] == self.estimator else []

    def _revived(self, stored: Stored, step: int) -> Group:
        task, group = Task(**stored["task"] | {"options": tuple(stored["task"]["options"])}), []
        for own in stored["traces"]:
            branches = [Branch(**arrays) for arrays in own["branches"]]
            group.append(Trace(task, **_plain(own["fields"]), branches=branches, age=step - stored["step"]))
            self.stored_credits[group[-1]] = [Credit(**arrays) for arrays in own["credits"]]
        return group


def _size(credits: list[Credit]) -> float:
    """A trace's mean |A|, so that length earns no priority."""
    advantages = np.concatenate([credit.advantages[credit.mask] for credit in credits])
    return float(np.abs(advantages).mean()) if len(advantages) else 0.0


def _stored(trace: Trace, credits: list[Credit]) -> Stored:
    return {
        "fields": {name: _plain(getattr(trace, name)) for name in _TRACE},
        "branches": [{name: getattr(branch, name) for name in _BRANCH} for branch in trace.branches],
        "credits": [dict(vars(credit)) for credit in credits],
    }


def _plain(value: Any) -> Any:
    """A copy, in which what JSON lacks (a date in a data file, say) has become text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))
