"""Asynchronous training: the rollouts of later steps run while this one trains.

As step k begins, the rollouts up to that of step k + S are launched, and each step trains on its own. So no trace is
more than S steps old, whatever the delays, and none is ever dropped for its age.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlkit.core.context import Context, Stream, generator
from rlkit.core.stored import revived, stored
from rlkit.core.trace import NamedModel
from rlkit.rollout.stream import GroupStream, Rollout


@dataclass
class _Launch:
    at: int  # the step that was beginning
    rollout: Rollout
    logged: dict[str, list[float]]
    task: asyncio.Task[None] | None = None  # None once it has succeeded


@dataclass
class Lookahead:
    stream: GroupStream[Any]
    staleness: int
    pauses: bool  # rollouts run across new weights, and beside each other
    models: Mapping[str, NamedModel]
    _launches: dict[int, _Launch] = field(default_factory=dict)  # by the step that will train on it

    async def collect(self, context: Context) -> Rollout:
        """The step's batch. The weights must have been published."""
        if not self.staleness:
            return await self.stream.collect(context)
        for step in range(context.step, min(context.step + self.staleness, context.limits.steps) + 1):
            if step not in self._launches:
                self._launch(step, context)
        launch = self._launches[context.step]
        if launch.task:
            await launch.task
        rollout = self._launches.pop(context.step).rollout
        context.logged.update(launch.logged)
        for trace in (trace for group in rollout.sampled for trace in group):
            trace.staleness = context.step - launch.at
        rollout.kept = await self.stream.top_up(rollout.kept, context)
        return rollout

    async def settle(self, *, wholly: bool = False) -> None:
        """Before new weights, running rollouts finish, unless they may pause. A failure waits for its own step."""
        if (running := self._tasks()) and (wholly or not self.pauses):
            await asyncio.wait(running)

    async def close(self) -> None:
        for task in (tasks := self._tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def state_dict(self) -> dict[str, Any]:
        """A finished rollout is kept whole. Of any other the prompts are, to be played again."""
        return {
            "finished": {step: _stored(launch) for step, launch in self._launches.items() if not launch.task},
            "prompts": [key for launch in self._launches.values() if launch.task for key in launch.rollout.prompts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._launches = {step: self._revived(each) for step, each in state["finished"].items()}
        self.stream.order.returned[:0] = state["prompts"]

    def _launch(self, step: int, now: Context) -> None:
        context = Context(step, now.limits, generator(self.stream.seed, Stream.AHEAD, step))
        earlier = [] if self.pauses else self._tasks()
        self._launches[step] = launch = _Launch(now.step, Rollout(), context.logged)

        async def fill() -> None:
            if earlier:  # one after another, they meet the data in the same order whatever the delays
                await asyncio.wait(earlier)
            await self.stream.fill(launch.rollout, context)
            launch.task = None

        launch.task = asyncio.create_task(fill())

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [launch.task for launch in self._launches.values() if launch.task]

    def _revived(self, state: dict[str, Any]) -> _Launch:
        sampled = [revived(group, models=self.models) for group in state["sampled"]]
        kept = [[sampled[group][place] for group, place in places] for places in state["kept"]]
        return _Launch(
            state["at"], Rollout(sampled, kept, Counter(state["dropped"]), state["refills"]), state["logged"]
        )


def _stored(launch: _Launch) -> dict[str, Any]:
    rollout = launch.rollout
    places = {trace: [g, place] for g, group in enumerate(rollout.sampled) for place, trace in enumerate(group)}
    return {
        "at": launch.at,
        "sampled": [stored(group) for group in rollout.sampled],
        "kept": [[places[trace] for trace in group] for group in rollout.kept],
        "dropped": dict(rollout.dropped),
        "refills": rollout.refills,
        "logged": launch.logged,
    }
