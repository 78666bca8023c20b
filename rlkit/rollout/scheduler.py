"""The scheduler: it launches groups, replaces each one that is dropped at once, and gives each step its batch.

Groups are numbered as they are launched, and the number decides a group's prompt and seeds. A step's batch is the next
`prompts_per_step` kept groups in that order, so it does not depend on which group finishes first. What was launched
beyond them is aborted and drawn again, or stays for a later step if it will not be too old.

With a staleness S, step k opens the steps up to k + S, and their rollouts run while it trains. They run one after
another, unless they may pause for new weights: then they overlap.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlkit.core.batching import cancel_all
from rlkit.core.context import Context, Limits, RngStream, seeded_rng
from rlkit.core.errors import ComponentError
from rlkit.core.trace import Group, Rollout, same_answer_fraction
from rlkit.rollout.finished import FinishedRollout
from rlkit.rollout.launch_order import Launch, LaunchOrder
from rlkit.rollout.order import DataOrder
from rlkit.rollout.runner import Play, RolloutRunner

POLL_SECONDS = 0.1
UNSCORED = "having no score"


@dataclass(frozen=True)
class Scheduling:
    limits: Limits
    seed: int
    max_refills: int
    staleness: int = 0
    pauses: bool = False  # whether a group may pause for new weights, and then go on
    launches_ahead: bool = True  # false if the environment has state, on which an aborted episode would leave a mark
    # If groups are sampled together, their rounding depends on each other. With this, timing does not choose them.
    fixed_batches: bool = False
    filters_in_order: bool = False  # if a shaper or a filter has state

    @property
    def budget(self) -> int:
        """The most groups that a step may sample."""
        return self.limits.prompts_per_step * (1 + self.max_refills)


@dataclass(eq=False)
class Scheduler:
    settings: Scheduling
    order: DataOrder
    runner: RolloutRunner
    shape_and_filter: Callable[[Group, Context], Awaitable[str | None]]  # that of `Algorithm`
    top_up: Callable[[list[Group], Context], Awaitable[list[Group]]]  # adds replayed groups
    # Work on the groups that are sure to be in the batch, for learners that are idle while the others are sampled.
    meanwhile: Callable[[list[Group], Context], Awaitable[None]] | None = None
    stopping: Callable[[], bool] = lambda: False
    changed: bool = False  # if the settings differ from the checkpoint's, its rollouts are sampled again

    def __post_init__(self) -> None:
        self._queue = LaunchOrder(self.settings.limits.prompts_per_step, self.settings.budget)
        self._finished: dict[int, FinishedRollout] = {}  # by the step that will train on it
        self._now = self._filling = self._horizon = 0  # the steps: under way, being filled, and the last that is open
        self._task: asyncio.Task[None] | None = None
        self._sessions: set[asyncio.Task[None]] = set()
        self._failures: dict[int, Exception] = {}  # by the group's number
        self._news, self._done = asyncio.Event(), asyncio.Event()

    async def collect(self, context: Context) -> Rollout:
        """The step's batch. The sampler must have the learner's weights."""
        self._open(context.step)
        while context.step not in self._finished:
            assert self._task
            if self._task.done():
                self._task.result()
            self._done.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if self.meanwhile else None):
                    await self._done.wait()
            if self.meanwhile and self._filling == context.step:
                await self.meanwhile(self._queue.surely_kept(), context)
        rollout = self._finished.pop(context.step).for_training(context)
        if (share := same_answer_fraction(self.runner.answers(rollout.sampled))) is not None:
            context.log("response/same_answer_fraction", share)
        rollout.kept = await self.top_up(rollout.kept, context)
        return rollout

    async def drain(self, *, wholly: bool = False) -> None:
        """Before new weights, the open steps' rollouts finish, unless they may pause. A failure waits for its step."""
        while self._task and not self._task.done() and (wholly or not self.settings.pauses) and not self.stopping():
            await asyncio.wait([self._task], timeout=POLL_SECONDS)
        if self.stopping():
            await self.aclose()

    async def aclose(self) -> None:
        await cancel_all([self._task] if self._task else [])

    def state_dict(self) -> dict[str, Any]:
        """A finished rollout is kept whole. The prompts of the others are not committed, so they are drawn again."""
        finished = {step: rollout.state_dict() for step, rollout in self._finished.items()}
        return {"finished": finished, "keep_rate": self._queue.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        finished, again = state["finished"], state.get("prompts", [])
        if self.changed:
            finished, again = {}, [key for each in finished.values() for key in each["prompts"]] + again
        self._finished = {step: FinishedRollout.restored(each, self.runner.models) for step, each in finished.items()}
        self._queue.history = state.get("keep_rate", self._queue.history)
        self.order.put_back(again)

    def _open(self, step: int) -> None:
        self._now, self._horizon = step, min(step + self.settings.staleness, self.settings.limits.steps)
        self._filling = self._unfinished_from(step)
        self._news.set()
        if not self._task or (self._task.done() and not self._task.exception()):
            self._task = asyncio.create_task(self._fill())
            self._task.add_done_callback(lambda _: self._done.set())

    async def _fill(self) -> None:
        try:
            while self._filling <= self._horizon:
                self._news.clear()
                if self.settings.fixed_batches:
                    self._launch_batches()
                else:
                    self._launch_more()
                self._raise_if_a_needed_group_failed()
                # Ctrl-C may have ended a reward's own processes, and so changed its scores.
                if self._queue.advance() and not self.stopping():
                    await self._finish_step()
                else:
                    await self._news.wait()
        finally:
            await cancel_all(self._sessions)

    def _launch_more(self) -> None:
        """Every group that the open steps are sure to need, and then those that the first will probably need."""
        settings, queue = self.settings, self._queue
        last = self._horizon if settings.pauses else self._filling
        end = 0
        for step in range(self._filling, last + 1):
            end = queue.end(end)
            while len(queue.launches) < end:
                self._launch(1, step, last)
        for _ in range(len(queue.launches), queue.likely_end(live=True) if settings.launches_ahead else 0):
            self._launch(1, last, last)

    def _launch_batches(self) -> None:
        """As many groups at a time as the step's start has decided, or else as the last batch's verdicts have."""
        queue, step = self._queue, self._filling
        if self.settings.launches_ahead:
            first = queue.likely_end(live=False)
            while (count := len(queue.launches)) < queue.end():
                self._launch(min(math.ceil(first / 2), queue.budget - count) if count else first, step, step)
        elif queue.all_judged and (missing := queue.end() - len(queue.launches)):
            self._launch(missing, step, step)

    def _launch(self, count: int, step: int, until: int) -> None:
        """Launch groups as one session. Their components are told `step`."""
        launches: dict[Play, Launch] = {}
        for _ in range(count):
            draw = self.order.draw()
            seeds = self._seeds(draw.number)
            context = Context(step, self.settings.limits, np.random.default_rng([seeds[0], 2]))
            play = Play(draw.prompt, seeds, context)
            launches[play] = Launch(draw, play, self._now, until)
        self._queue.launches += launches.values()
        session = asyncio.create_task(self.runner.run(list(launches), partial(self._judge, launches)))
        self._sessions.add(session)
        session.add_done_callback(partial(self._session_ended, list(launches.values())))

    def _session_ended(self, launches: list[Launch], session: asyncio.Task[None]) -> None:
        """What is not an `Exception` passes `_judge` by, and its group would be waited for for ever."""
        self._sessions.remove(session)
        if not session.cancelling() and (session.cancelled() or session.exception()):
            lost = next((launch for launch in launches if not launch.judged), launches[0])
            cause = "CancelledError" if session.cancelled() else repr(session.exception())
            message = f"On {lost.draw.prompt.task.place}, the environment or another component raised {cause}."
            self._failures.setdefault(lost.draw.number, ComponentError(message))
            self._news.set()

    def _seeds(self, number: int) -> list[int]:
        """One for each episode. A batch's worth of groups shares a random stream."""
        limits = self.settings.limits
        batch, place = divmod(number, limits.prompts_per_step)
        rng = seeded_rng(self.settings.seed, RngStream.ROLLOUT, batch + 1)
        rng.bit_generator.advance(place * limits.group_size)  # type: ignore[attr-defined]
        return rng.integers(2**63 - 1, size=limits.group_size).tolist()

    async def _judge(self, launches: dict[Play, Launch], play: Play, playing: Awaitable[None]) -> None:
        """Play a group, score, shape and filter it, and note whether it is kept."""
        launch = launches[play]
        try:
            await playing
            scorer = self.runner.task(play.prompt.source).scorer
            if any(task.scorer.has_state for task in self.runner.tasks.values()):
                self._news.set()
                await launch.may_score.wait()
            if scorer.follows_with_state:  # it comes after the other rewards, which may take any time
                await launch.may_filter.wait()
            await self.runner.score(play)
            if self.settings.filters_in_order:
                await launch.may_filter.wait()
            launch.kept = [trace for trace in play.traces if trace.scored]
            launch.dropped_by = await self.shape_and_filter(launch.kept, play.context) if launch.kept else UNSCORED
            self._queue.note_verdict(launch)
        except Exception as error:
            self._failures[launch.draw.number] = error
        self._news.set()

    def _raise_if_a_needed_group_failed(self) -> None:
        """Timing decides whether a surplus group gets as far as its failure, so that must not end the run."""
        if self._failures and (first := min(self._failures)) < self.order.committed.groups + self._queue.end():
            raise self._failures[first]

    async def _finish_step(self) -> None:
        following, rest = self._unfinished_from(self._filling + 1), self._queue.launches[self._queue.end() :]
        carries_over = bool(rest) and rest[0].until >= following
        if not carries_over:
            await cancel_all(self._sessions)
        used = self._queue.take()
        self.order.commit([(launch.draw, all(t.correctness == 1 for t in launch.play.traces)) for launch in used])
        surplus: list[Launch] = []
        if not carries_over:
            surplus = self._queue.clear()
            self.order.rewind()
            self._failures.clear()
        self._finished[self._filling] = FinishedRollout.of(used, surplus, skips_solved=bool(self.order.solved))
        self._filling = following
        self._done.set()

    def _unfinished_from(self, step: int) -> int:
        while step in self._finished:
            step += 1
        return step
