"""Reward functions by path: those written for TRL or verl, unchanged, and rlkit's own kind."""

import inspect
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from rlkit.core.components import Component
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ConfigError, suggest
from rlkit.core.plugins import import_plugin
from rlkit.core.registry import RewardRegistry
from rlkit.core.trace import Group, Task, Trace
from rlkit.tasks.data.rows import canonical
from rlkit.tasks.rewards.running import DEFAULT_THREADS

DEFAULT_FUNCTION = "compute_score"  # verl's


def is_path(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def short_name(path: str) -> str:
    """What a reward that was given by path is logged as."""
    return (path.rpartition(":")[2] if ":" in path else DEFAULT_FUNCTION) if is_path(path) else path


def by_path(name: str, path: str, parameters: dict[str, Any], limits: Limits) -> Component:
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION`. Its signature says whose convention it follows."""
    source, function_name = path.rpartition(":")[0] or path, short_name(path if is_path(path) else f"{path}.py")
    module = import_plugin(source, f"task.rewards.{name}")
    if not callable(function := getattr(module, function_name, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"task.rewards.{name}: {source} has no '{function_name}'. {suggest(function_name, known)}")
    arguments = inspect.signature(function).parameters
    if "completions" not in arguments and "solution_str" not in arguments:
        private = RewardRegistry("reward")
        private(name)(function)
        return private.build({name: parameters}, "task.rewards", limits)[0]
    if unknown := parameters.keys() - _accepted(function, parameters).keys():
        raise ConfigError(f"task.rewards.{name}.{min(unknown)}: unknown key. {suggest(min(unknown), arguments)}")
    is_trl = "completions" in arguments
    target: _Trl | _Verl = (_Trl if is_trl else _Verl)(name, function, parameters)
    traits = {
        "by_group": is_trl,
        "gold": target.missing_column if isinstance(target, _Trl) else None,
        "needs_answer": not is_trl,
        "threads": DEFAULT_THREADS,
        "async": inspect.iscoroutinefunction(function),
    }
    return Component("reward", name, parameters, traits, target, 2)


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    return {key: value for key, value in arguments.items() if takes_any or key in declared}


class _Adapter:
    def __init__(self, name: str, function: Callable[..., Any], parameters: dict[str, Any]) -> None:
        self.name, self.function, self.parameters = name, function, parameters

    def call(self, **arguments: Any) -> Any:
        return self.function(**_accepted(self.function, arguments | self.parameters))


class _Trl(_Adapter):
    """`f(prompts, completions, completion_ids, trainer_state, **columns)`, with a list in each."""

    GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

    def missing_column(self, task: Task) -> str | None:
        given = {*self.GIVEN, *self.parameters, *self._columns(task)}
        declared = inspect.signature(self.function).parameters.values()
        needed = [p.name for p in declared if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        return next((f"comes without the column '{name}'" for name in needed if name not in given), None)

    def _columns(self, task: Task) -> dict[str, Any]:
        """Spelt as the function spells them, where only case or spacing differs."""
        spelling = {canonical(name): name for name in inspect.signature(self.function).parameters}
        row = task.row or {**task.info, "answer": task.answer}
        return {spelling.get(canonical(key), key): value for key, value in row.items()}

    def __call__(self, group: Group, context: Context) -> Any:
        task = group[0].task
        # As in TRL, a data set of messages gets messages back, and one of text gets text.
        is_chat = not task.row or any(_is_chat(value) for value in task.row.values())
        return self.call(
            **{key: [value] * len(group) for key, value in self._columns(task).items() if key != "prompt"}
            | {
                "prompts": [task.messages if is_chat else task.messages[-1]["content"]] * len(group),
                "completions": [
                    [{"role": "assistant", "content": trace.response}] if is_chat else trace.response for trace in group
                ],
                "completion_ids": [[t for b in trace.branches for t in b.tokens[b.mask].tolist()] for trace in group],
                "trainer_state": SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.limits.steps),
                "log_metric": lambda key, value: context.log(f"{self.name}/{key}", value),
                "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart here
            }
        )


class _Verl(_Adapter):
    """`compute_score(data_source, solution_str, ground_truth, extra_info)`, giving a number or a dict with `score`."""

    def __call__(self, trace: Trace, context: Context) -> Any:
        info = trace.task.info
        judging = info.get("reward_model")
        result = self.call(
            data_source=info.get("data_source"),
            solution_str=trace.response,
            ground_truth=judging.get("ground_truth") if isinstance(judging, dict) else trace.task.answer,
            extra_info=info.get("extra_info") or {},
        )
        return self._later(result, context) if inspect.isawaitable(result) else self._score(result, context)

    async def _later(self, result: Awaitable[Any], context: Context) -> Any:
        return self._score(await result, context)

    def _score(self, result: Any, context: Context) -> Any:
        if not isinstance(result, dict) or "score" not in result:
            return result
        for key, value in result.items():
            if key != "score" and isinstance(value, int | float):
                context.log(f"{self.name}/{key}", value)
        return result["score"]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]
