"""Each step's batch. With a staleness S above 0, the rollouts of later steps run while this one trains.

As step k begins, the rollouts up to that of step k + S are launched, and each step trains on its own. So no trace is
more than S steps old, whatever the delays, and none is ever dropped for its age.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlkit.core.context import Context, RngStream, seeded_rng
from rlkit.core.serialization import deserialize_group, serialize_group
from rlkit.core.trace import Group, NamedModel, Rollout
from rlkit.rollout.stream import GroupStream

POLL_SECONDS = 0.1


@dataclass
class _Launch:
    at: int  # the step that was beginning
    rollout: Rollout
    logged: dict[str, list[float]]
    task: asyncio.Task[None] | None = None  # None once it has succeeded


@dataclass
class AsyncRollouts:
    stream: GroupStream
    top_up: Callable[[list[Group], Context], Awaitable[list[Group]]]  # adds replayed groups
    staleness: int
    pauses: bool  # whether a rollout may pause for new weights and then go on, beside other rollouts
    models: Mapping[str, NamedModel]
    stopping: Callable[[], bool] = lambda: False
    changed: bool = False  # if the settings differ from the checkpoint's, its rollouts are sampled again
    _launches: dict[int, _Launch] = field(default_factory=dict)  # by the step that will train on it

    async def collect(self, context: Context) -> Rollout:
        """The step's batch. The sampler must have the learner's weights."""
        if self.staleness:
            rollout = await self._sampled_ahead(context)
        else:
            rollout = Rollout()
            await self.stream.fill(rollout, context)
        rollout.kept = await self.top_up(rollout.kept, context)
        return rollout

    async def _sampled_ahead(self, context: Context) -> Rollout:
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
        return rollout

    async def drain(self, *, wholly: bool = False) -> None:
        """Before new weights, running rollouts finish, unless they may pause. A failure waits for its own step."""
        running = set(self._tasks() if wholly or not self.pauses else ())
        while running and not self.stopping():
            _, running = await asyncio.wait(running, timeout=POLL_SECONDS)
        if self.stopping():
            await self.aclose()

    async def aclose(self) -> None:
        for task in (tasks := self._tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def state_dict(self) -> dict[str, Any]:
        """A finished rollout is kept whole. Of an unfinished one only the prompts are, to be sampled again."""
        return {
            "finished": {step: _serialize(launch) for step, launch in self._launches.items() if not launch.task},
            "prompts": [key for launch in self._launches.values() if launch.task for key in launch.rollout.prompts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        finished, again = state["finished"], state["prompts"]
        if self.changed:
            finished, again = {}, [key for each in finished.values() for key in each["prompts"]] + again
        self._launches = {step: self._deserialize(each) for step, each in finished.items()}
        self.stream.order.returned[:0] = again

    def _launch(self, step: int, now: Context) -> None:
        context = Context(step, now.limits, seeded_rng(self.stream.seed, RngStream.AHEAD, step))
        earlier = [] if self.pauses else self._tasks()
        self._launches[step] = launch = _Launch(now.step, Rollout(), context.logged)

        async def fill() -> None:
            if earlier:  # one after another, they meet the data in the same order whatever the delays
                await asyncio.wait(earlier)
            await self.stream.fill(launch.rollout, context)
            if not self.stopping():  # Ctrl-C may have ended a reward's own processes, and so changed its scores
                launch.task = None

        launch.task = asyncio.create_task(fill())

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [launch.task for launch in self._launches.values() if launch.task]

    def _deserialize(self, state: dict[str, Any]) -> _Launch:
        sampled = [deserialize_group(group, models=self.models) for group in state["sampled"]]
        kept = [[sampled[group][place] for group, place in places] for places in state["kept"]]
        rollout = Rollout(sampled, kept, Counter(state["dropped"]), state["refills"], state["prompts"])
        return _Launch(state["at"], rollout, state["logged"])


def _serialize(launch: _Launch) -> dict[str, Any]:
    rollout = launch.rollout
    places = {trace: [g, place] for g, group in enumerate(rollout.sampled) for place, trace in enumerate(group)}
    return {
        "at": launch.at,
        "sampled": [serialize_group(group) for group in rollout.sampled],
        "kept": [[places[trace] for trace in group] for group in rollout.kept],
        "dropped": dict(rollout.dropped),
        "refills": rollout.refills,
        "prompts": rollout.prompts,
        "logged": launch.logged,
    }
