"""A run's tools: how a model is told of them, and how its calls are answered."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from pydantic import PydanticUserError

from rlkit.config.components import Component, argument_model
from rlkit.config.validation import Strict, validate
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.envs.tool_calls import Call, hermes_calls, plain_calls

ToolFormat = Literal["hermes", "plain"]


@dataclass(frozen=True)
class Tool:
    component: Component
    arguments: type[Strict]
    description: str
    parameters: dict[str, Any]  # a JSON schema

    @classmethod
    def of(cls, component: Component) -> "Tool":
        target = component.target
        try:
            arguments = argument_model(target)
            schema = arguments.model_json_schema()
        except PydanticUserError as error:
            problem = error.message.splitlines()[0]
            raise ConfigError(f"task.tools.{component.name}: its arguments need JSON types. {problem}") from None
        for part in (schema, *schema["properties"].values()):
            for key in ("title", "additionalProperties") if part is schema else ("title",):
                part.pop(key, None)
        schema.pop("description", None)
        return cls(component, arguments, inspect.getdoc(target) or "", schema)

    def start(self, given: dict[str, Any]) -> Future[Any]:
        checked, target = validate(self.arguments, given), self.component.target
        arguments = {str(f.alias): getattr(checked, slot) for slot, f in self.arguments.model_fields.items()}
        call = partial(target, *arguments.values(), **(self.component.parameters if inspect.isroutine(target) else {}))
        if self.component.is_async:
            return asyncio.run_coroutine_threadsafe(_contained(call()), _tool_loop())
        return _in_a_thread(call)


@dataclass(frozen=True)
class Toolbox:
    tools: dict[str, Tool]
    format: ToolFormat

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        return [
            {"type": "function", "function": {"name": name, "description": t.description, "parameters": t.parameters}}
            for name, t in self.tools.items()
        ]

    @property
    def manual(self) -> str:
        """For the system prompt, in the plain format."""
        lines = [f"{name}({', '.join(own)}): {self.tools[name].description}" for name, own in self._names().items()]
        return "\n".join(["To use a tool, write its call and stop. You will be given the result.", *lines])

    def calls(self, reply: str) -> list[Call]:
        return list(hermes_calls(reply) if self.format == "hermes" else plain_calls(reply, self._names()))

    async def answer(self, reply: str, context: Context) -> list[str]:
        """An observation for each call. They run one after another, since one may depend on the one before."""
        results = []
        for call in self.calls(reply):
            text, failed = await self._outcome(call)
            context.log("tool/error_fraction", failed)
            results.append(f"Error: {text}" if failed else text)
        return results

    async def _outcome(self, call: Call) -> tuple[str, bool]:
        if isinstance(call, str):
            return f"{call}.", True
        name, arguments = call
        if name not in self.tools:
            return f"there is no such tool. The tools are: {', '.join(self.tools)}.", True
        seconds = self.tools[name].component.options["timeout"]
        try:
            running = self.tools[name].start(arguments)
            await asyncio.wait([ended := asyncio.wrap_future(running)], timeout=seconds)
            in_time = running.done()  # not `ended`: the sampler may have kept this loop from hearing of it
            if not ended.cancel() and not ended.cancelled():
                ended.exception()  # or asyncio would report it as lost
            if not in_time:
                return f"{name} took more than {seconds:g} seconds.", True
            result = running.result()
            return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False), False
        except ConfigError as error:
            return str(error), True
        except Exception as error:
            return f"{type(error).__name__}: {error}", True

    def _names(self) -> dict[str, list[str]]:
        return {name: list(tool.parameters["properties"]) for name, tool in self.tools.items()}


@cache
def _tool_loop() -> asyncio.AbstractEventLoop:
    """Async tools have a loop of their own, since the embedded sampler holds the run's for a token at a time."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _contained(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(repr(error)) from None


def _in_a_thread(call: Callable[[], Any]) -> Future[Any]:
    """Not a pool's: one that never returns would take a place for good, and keep the process from exiting."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            passable = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.set_exception(error if passable else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return outcome
