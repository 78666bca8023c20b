"""Scoring traces: each reward by name, and their weighted sum."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rlkit.core import registry
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ComponentError, ConfigError, suggest
from rlkit.core.schedule import Schedule
from rlkit.core.settings import Count, TaskSettings
from rlkit.core.trace import Group, Task, Trace
from rlkit.core.validation import Strict, validate
from rlkit.tasks.rewards import foreign
from rlkit.tasks.rewards.builtin import marked_answer
from rlkit.tasks.rewards.running import DEFAULT_THREADS, Reward, Score
from rlkit.tasks.rewards.signals import watching_signals


class _Entry(Strict):
    """What any entry of `task.rewards` takes, beside its own parameters."""

    weight: Schedule = Schedule.parse(1)
    threads: Count | None = None
    function: str | None = None


@dataclass(frozen=True)
class Scorer:
    rewards: list[Reward]
    correct: Reward
    count_errors: bool
    warn: Callable[[str], None]
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def build(cls, task: TaskSettings, limits: Limits, warn: Callable[[str], None]) -> "Scorer":
        rewards = [_reward(key, entry, limits) for key, entry in task.rewards.items()]
        by_name = {reward.name: reward for reward in rewards}
        if len(by_name) < len(rewards):
            raise ConfigError("task.rewards: two share a name. Name them apart, as in {NAME: {function: FILE.py:f}}.")
        correct = foreign.short_name(task.correct or rewards[0].name)
        if correct not in by_name:
            raise ConfigError(
                f"task.correct names '{correct}', which is not in task.rewards. {suggest(correct, by_name)}"
            )
        if by_name[correct].follows:
            raise ConfigError(f"task.correct: '{correct}' cannot say what is correct. Name another of task.rewards.")
        return cls(rewards, by_name[correct], task.on_reward_error == "count", warn)

    @property
    def needs_answers(self) -> bool:
        return any(reward.component.traits["needs_answer"] for reward in self.rewards)

    def gold_problem(self, task: Task) -> str | None:
        """Why a reward cannot judge by this task's gold, if one cannot."""
        for reward in self.rewards:
            if (check := reward.component.traits.get("gold")) and (problem := check(task)):
                return f"{task.place}: the answer {task.answer!r:.80} {problem}, which the reward '{reward.name}' needs"
        return None

    def instruction(self, task: Task) -> str | None:
        """What a prompt must ask for, so that the rewards can find the answer."""
        return next((ask(task) for reward in self.rewards if (ask := reward.component.traits.get("instruction"))), None)

    def answer(self, trace: Trace) -> str | None:
        """The answer that a trace votes for."""
        if extract := self.correct.component.traits.get("answer"):
            return extract(trace)
        return marked_answer(trace) or trace.response.strip()

    def weights(self, context: Context) -> dict[str, float]:
        return {reward.name: reward.weight.at(context.progress) for reward in self.rewards}

    async def score(self, groups: list[Group], context: Context) -> None:
        """Fill in each trace's scores and reward. The rewards run alongside each other."""
        for name, weight in self.weights(context).items():
            context.log(f"weight/{name}", weight)
        apart = [replace(context, rng=rng) for rng in context.rng.spawn(len(self.rewards))]
        traces = [trace for group in groups for trace in group]
        columns: dict[str, dict[Trace, Score]] = {}
        for follows in (False, True):
            calls = {
                r.name: r.scores(groups, c) for r, c in zip(self.rewards, apart, strict=True) if r.follows == follows
            }
            with watching_signals():
                columns.update(zip(calls, await asyncio.gather(*calls.values()), strict=True))
            for trace, score in columns[self.correct.name].items():
                trace.correctness = None if isinstance(score, ComponentError) else score
        for trace in traces:
            if extract := self.correct.component.traits.get("answer"):
                context.log("response/unanswered_fraction", not (trace.correctness or extract(trace)))
            self._combine(trace, {reward.name: columns[reward.name][trace] for reward in self.rewards}, context)

    def _combine(self, trace: Trace, scores: dict[str, Score], context: Context) -> None:
        errors = {name: score for name, score in scores.items() if isinstance(score, ComponentError)}
        if errors and not self.count_errors:
            raise ComponentError(
                f"{next(iter(errors.values()))} To count errors and go on, set task.on_reward_error=count."
            )
        for name in scores if self.count_errors else ():
            context.log(f"score/{name}/error_fraction", name in errors)
        for name in errors.keys() - self._warned:
            self._warned.add(name)
            self.warn(f"{errors[name]} Such traces are left out, and counted in score/{name}/error_fraction.")
        trace.scores = {name: None if isinstance(score, ComponentError) else score for name, score in scores.items()}
        if not errors:  # a failure leaves the sum unknown, so the trace stays out of training
            trace.weigh(self.weights(context))


def _reward(key: str, entry: Any, limits: Limits) -> Reward:
    name = foreign.short_name(key)
    common = {k: v for k, v in entry.items() if k in _Entry.model_fields} if isinstance(entry, dict) else entry
    options = validate(_Entry, common, f"task.rewards.{name}")
    parameters = {k: v for k, v in entry.items() if k not in common}
    if options.function or foreign.is_path(key):
        component = foreign.by_path(name, options.function or key, parameters, limits)
    else:
        (component,) = registry.reward.build({name: parameters}, "task.rewards", limits)
    # An instance or a model has state, so its calls do not overlap unless the user says that they may.
    stateless = inspect.isroutine(component.target) and not component.traits.get("model")
    threads = component.traits.get("threads", DEFAULT_THREADS if stateless else 1)
    return Reward(component, options.weight, threads if options.threads is None else options.threads)
