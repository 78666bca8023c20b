"""Scoring traces: each reward by name, and their weighted sum."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlkit.config import passed, registry
from rlkit.config.components import Component
from rlkit.config.schedule import Schedule
from rlkit.config.settings import Count, Positive, TaskSettings
from rlkit.config.slots import is_path, short_name
from rlkit.config.validation import Strict, validate
from rlkit.core.batching import all_of
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ComponentError, ConfigError, suggest
from rlkit.core.trace import Group, Task, Trace
from rlkit.rewards import builtin, foreign
from rlkit.rewards.builtin import marked_answer
from rlkit.rewards.running import Reward, Score

Scores = dict[str, Score]  # of one trace, by reward


class _Entry(Strict):
    """What any entry of `task.rewards` takes, beside its own parameters."""

    weight: Schedule = Schedule.parse(1)
    threads: Count | None = None
    timeout: Positive | None = None
    function: str | None = None


class Scorer:
    def __init__(self, task: TaskSettings, limits: Limits, warn: Callable[[str], None]) -> None:
        self.rewards = [_reward(key, entry, limits) for key, entry in task.rewards.items()]
        named = {reward.name: reward for reward in self.rewards}
        if len(named) < len(self.rewards):
            raise ConfigError("task.rewards: two have the same name. Rename one, as in {NAME: {function: FILE.py:f}}.")
        name = short_name(task.correct or self.rewards[0].name)
        if name not in named:
            raise ConfigError(f"task.correct names '{name}', which is not in task.rewards. {suggest(name, named)}")
        if named[name].traits.follows:
            raise ConfigError(f"task.correct: '{name}' depends on correctness. Name another of task.rewards.")
        others = [] if task.correct else [reward for reward in self.rewards[1:] if _may_decide(reward)]
        self.deciding = [named[name], *others]  # in each group, the first of these that applies says what is correct
        self.count_errors, self.warn = task.on_reward_error == "count", warn
        self.has_state = any(reward.has_state for reward in self.rewards)
        self.follows_with_state = any(reward.has_state and reward.traits.follows for reward in self.rewards)
        self._warned: set[str] = set()

        readers = [reward.traits for reward in self.rewards if reward.traits.needs_answer]
        self.needs_answers = any(not traits.answer_is_optional for traits in readers)
        self.wants_answers = bool(readers)
        self.is_numeric = bool(readers) and all(traits.numeric for traits in readers)  # golds are only read as maths
        # Only a user's check of a gold may read other columns.
        checking = [reward.component for reward in self.rewards if reward.traits.gold]
        self.checks_whole_rows = any(not part.is_built_in or part.traits.foreign for part in checking)
        self.checks_whole_rows |= any(reward.traits.task for reward in self.rewards)

    def read_golds(self, golds: Callable[[], list[str]]) -> None:
        for reward in self.rewards:
            if read := reward.traits.golds:
                read(golds())

    def gold_problem(self, task: Task) -> str | None:
        """Why a reward cannot judge by this task's gold, if one cannot."""
        for reward in self.rewards:
            if reward.traits.task and (problem := reward.traits.task(task, **reward.component.parameters)):
                return f"{task.place}: for the reward '{reward.name}', the row {problem}"
            if (check := reward.traits.gold) and (problem := check(task)):
                return f"{task.place}: the answer {task.answer!r:.80} {problem}, which the reward '{reward.name}' needs"
        return None

    def instruction(self, task: Task) -> str | None:
        """What a prompt must ask for, so that the rewards can find the answer."""
        return next((ask(task) for reward in self.rewards if (ask := reward.traits.instruction)), None)

    def answer(self, trace: Trace) -> str | None:
        """The answer that a trace votes for."""
        applied = (reward for reward in self.deciding if trace.scores.get(reward.name) is not None)
        if extract := next(applied, self.deciding[0]).traits.answer:
            return extract(trace)
        return marked_answer(trace) or trace.response.strip()

    def weights(self, context: Context) -> dict[str, float]:
        return {reward.name: reward.weight.at(context.progress) for reward in self.rewards}

    async def score_episode(self, trace: Trace, context: Context) -> Scores:
        """The scores that need not wait for the rest of the trace's group."""
        rewards = [reward for reward in self.rewards if not _waits_for_the_group(reward)]
        return {name: score for name, (score,) in (await self._run(rewards, [trace], context)).items()}

    async def score_group(self, group: Group, early: list[Scores], context: Context) -> None:
        """Add the other scores to those of `score_episode`, and fill in each trace's scores and reward."""
        weights = self.weights(context)
        for name, weight in weights.items():
            context.log(f"weight/{name}", weight)
        columns = {name: [scores[name] for scores in early] for name in early[0]}
        rest = [reward for reward in self.rewards if reward.name not in columns]
        columns |= await self._run([reward for reward in rest if not reward.traits.follows], group, context)
        self._decide(group, columns, context)
        columns |= await self._run([reward for reward in rest if reward.traits.follows], group, context)
        for place, trace in enumerate(group):
            self._combine(trace, {name: columns[name][place] for name in weights}, weights, context)

    async def _run(self, rewards: list[Reward], traces: Group, context: Context) -> dict[str, list[Score]]:
        """The rewards run alongside each other."""
        contexts = [replace(context, rng=rng) for rng in context.rng.spawn(len(rewards))]
        calls = [
            reward.scores(traces, own, stop_at_error=not self.count_errors)
            for reward, own in zip(rewards, contexts, strict=True)
        ]
        try:
            found = [await calls[0]] if len(calls) == 1 else await all_of(calls)
        except ComponentError as error:
            raise ComponentError(f"{error} To count errors and go on, set task.on_reward_error=count.") from None
        return {reward.name: scores for reward, scores in zip(rewards, found, strict=True)}

    def _decide(self, group: Group, columns: dict[str, list[Score]], context: Context) -> None:
        """One reward says what is correct for the whole group, so that its traces compare."""
        applied = (reward for reward in self.deciding if any(score is not None for score in columns[reward.name]))
        reward = next(applied, self.deciding[0])
        for trace, score in zip(group, columns[reward.name], strict=True):
            trace.correctness = None if isinstance(score, ComponentError) else score
            if extract := reward.traits.answer:
                context.log("response/unanswered_fraction", not (trace.correctness or extract(trace)))

    def _combine(self, trace: Trace, scores: Scores, weights: dict[str, float], context: Context) -> None:
        errors = {name: score for name, score in scores.items() if isinstance(score, ComponentError)}
        for name in scores if self.count_errors else ():
            context.log(f"score/{name}/error_fraction", name in errors)
        for name in errors.keys() - self._warned:
            self._warned.add(name)
            self.warn(f"{errors[name]} Such traces are not trained on, and are counted in score/{name}/error_fraction.")
        trace.scores = {name: None if isinstance(score, ComponentError) else score for name, score in scores.items()}
        if not errors:  # a failure leaves the sum unknown, so the trace stays out of training
            trace.weigh(dict(weights))


def _waits_for_the_group(reward: Reward) -> bool:
    """A model computes a group's prompt once if it gets the traces together, and state must see them in order."""
    return reward.traits.by_group or reward.traits.follows or bool(reward.traits.model) or reward.has_state


def _may_decide(reward: Reward) -> bool:
    """`format` and `length` apply to every row, and say nothing about an answer."""
    return not reward.traits.follows and reward.component.target not in (builtin.format, builtin.length)


def _reward(key: str, entry: Any, limits: Limits) -> Reward:
    name = short_name(key)
    common = {k: v for k, v in entry.items() if k in _Entry.model_fields} if isinstance(entry, dict) else entry
    path = common.get("function") if isinstance(common, dict) else None
    path = path if isinstance(path, str) else key if is_path(key) else None
    if not path:
        registry.reward.require(name, "task.rewards")
    function = foreign.load(name, path) if path else registry.reward.entries[name].source
    if "timeout" in inspect.signature(function).parameters and isinstance(common, dict):
        common.pop("timeout", None)  # the reward's own parameter
    options = validate(_Entry, common, f"task.rewards.{name}")
    parameters = {k: v for k, v in entry.items() if k not in common}
    if path:
        component = foreign.adapted(name, function, parameters, limits)
        if passed.is_passed(path) and not (component.traits.foreign or component.traits.gold):
            # It has no decorator to say that it needs no gold, so the rows may or may not have one.
            component = replace(component, traits=replace(component.traits, answer_is_optional=True))
    else:
        (component,) = registry.reward.build({name: parameters}, "task.rewards", limits)
    return Reward(_with_methods_bound(component), options.weight, options.threads, options.timeout)


def _with_methods_bound(component: Component) -> Component:
    methods = dict(inspect.getmembers(type(component.target), inspect.isfunction))
    bound = {
        key: getattr(component.target, trait.__name__)
        for key, trait in vars(component.traits).items()
        if inspect.isfunction(trait) and methods.get(trait.__name__) is trait
    }
    return replace(component, traits=replace(component.traits, **bound))
