"""A run's tools, and the answers to a model's calls."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from pydantic import PydanticUserError

from rlkit.config.components import Component, argument_model
from rlkit.config.validation import validate
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError, RunError
from rlkit.envs.formats import Call, Schema
from rlkit.rewards.threads import Outcome, OutOfTime, in_a_thread, outcome_within


class Tool:
    def __init__(self, component: Component) -> None:
        self.component, self.description = component, inspect.getdoc(component.target) or ""
        try:
            self.arguments = argument_model(component.target)
            self.parameters = self.arguments.model_json_schema()
        except PydanticUserError as error:
            problem = error.message.splitlines()[0]
            raise ConfigError(f"task.tools.{component.name}: its arguments need JSON types. {problem}") from None
        for key in ("title", "description", "additionalProperties"):
            self.parameters.pop(key, None)
        for parameter in self.parameters["properties"].values():
            parameter.pop("title", None)
        function = {"name": component.name, "description": self.description, "parameters": self.parameters}
        self.schema: Schema = {"type": "function", "function": function}  # as chat templates take it

    async def run(self, given: dict[str, Any], seconds: float) -> Any:
        checked = validate(self.arguments, given)
        call = partial(self.component, *(getattr(checked, slot) for slot in self.arguments.model_fields))
        running = in_the_background(call, self.component.is_async, f"tool-{self.component.name}")
        result, error = await outcome_within(seconds, running)
        if error is None:
            return result
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise RuntimeError(repr(error))  # sys.exit() in a tool must not end the run


@dataclass(frozen=True)
class Toolbox:
    tools: dict[str, Tool]
    format: str

    @property
    def schemas(self) -> list[Schema]:
        return [tool.schema for tool in self.tools.values()]

    async def answer(self, calls: list[Call], context: Context) -> list[str]:
        """An observation for each call. They run one after another, since one may depend on the one before."""
        results = []
        for call in calls:
            text, failed = await self._result(call)
            context.log("tool/error_fraction", failed)
            results.append(f"Error: {text}" if failed else text)
        return results

    async def _result(self, call: Call) -> tuple[str, bool]:
        if isinstance(call, str):
            return f"{call}.", True
        name, arguments = call
        if name not in self.tools:
            return f"there is no such tool. The tools are: {', '.join(self.tools)}.", True
        seconds = self.tools[name].component.options["timeout"]
        try:
            result = await self.tools[name].run(arguments, seconds)
            return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False), False
        except OutOfTime:
            return f"{name} took more than {seconds:g} seconds.", True
        except ConfigError as error:
            return str(error), True
        except RunError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}", True


def in_the_background(call: Callable[[], Any], is_async: bool, name: str) -> Future[Outcome]:
    if is_async:
        return asyncio.run_coroutine_threadsafe(_outcome_of(call()), event_loop("users' code"))
    return in_a_thread(call, name)


@cache
def event_loop(purpose: str) -> asyncio.AbstractEventLoop:
    """One in a thread of its own, since the embedded sampler holds the run's for a token at a time."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=purpose, daemon=True).start()
    return loop


async def _outcome_of(call: Awaitable[Any]) -> Outcome:
    try:
        return await call, None
    except (Exception, SystemExit) as error:  # SystemExit would end the loop
        return None, error
