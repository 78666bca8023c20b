"""A run's tools: how a model is told of them, and how its calls are parsed (never executed) and answered."""

import ast
import asyncio
import inspect
import json
import re
import threading
import warnings
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from pydantic import PydanticUserError

from rlkit.config.components import Component, argument_model
from rlkit.config.validation import validate
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.rewards.threads import Outcome, OutOfTime, in_a_thread, outcome_within

ToolFormat = Literal["hermes", "plain"]
Call = tuple[str, dict[str, Any]] | str  # a name and arguments, or what is wrong with it

_HERMES = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_BRACKET = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]""")  # strings match, so as to be passed over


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
        self.names = list(self.parameters["properties"])
        function = {"name": component.name, "description": self.description, "parameters": self.parameters}
        self.schema = {"type": "function", "function": function}  # as chat templates take it

    async def run(self, given: dict[str, Any], seconds: float) -> Any:
        checked = validate(self.arguments, given)
        call = partial(self.component, *(getattr(checked, slot) for slot in self.arguments.model_fields))
        if self.component.is_async:
            running = asyncio.run_coroutine_threadsafe(_outcome_of(call()), _event_loop())
        else:
            running = in_a_thread(call, f"tool-{self.component.name}")
        result, error = await outcome_within(seconds, running)
        if error is None:
            return result
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise RuntimeError(repr(error))  # sys.exit() in a tool must not end the run


@dataclass(frozen=True)
class Toolbox:
    tools: dict[str, Tool]
    format: ToolFormat

    @property
    def manual(self) -> str:
        """For the system prompt, in the plain format."""
        lines = [f"{name}({', '.join(tool.names)}): {tool.description}" for name, tool in self.tools.items()]
        return "\n".join(["To use a tool, write its call and stop. You will be given the result.", *lines])

    def calls(self, reply: str) -> list[Call]:
        return list(_hermes_calls(reply) if self.format == "hermes" else _plain_calls(reply, self.tools))

    async def answer(self, reply: str, context: Context) -> list[str]:
        """An observation for each call. They run one after another, since one may depend on the one before."""
        results = []
        for call in self.calls(reply):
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
        except Exception as error:
            return f"{type(error).__name__}: {error}", True


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Async tools have a loop of their own, since the embedded sampler holds the run's for a token at a time."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _outcome_of(call: Awaitable[Any]) -> Outcome:
    try:
        return await call, None
    except (Exception, SystemExit) as error:  # SystemExit would end the loop
        return None, error


def _hermes_calls(text: str) -> Iterator[Call]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""
    for body, closed in _HERMES.findall(text):
        try:
            call = json.loads(body)
            name, arguments = call["name"], call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, KeyError, TypeError, RecursionError):
            name = arguments = None
        if closed and isinstance(name, str) and isinstance(arguments, dict):
            yield name, arguments
        else:
            yield 'a call is {"name": NAME, "arguments": {...}} in JSON, between tool_call tags'


def _plain_calls(text: str, tools: dict[str, Tool]) -> Iterator[Call]:
    """`name(arguments)`, with Python's literals. A tool of one parameter also takes bare text."""
    opening, position = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, tools))})\("), 0
    while match := opening.search(text, position):
        if (position := _closing(text, match.end())) < 0:
            yield f"the call to {match[1]} lacks its closing bracket"
            return
        names, inner = tools[match[1]].names, text[match.end() : position].strip()
        if (arguments := _literals(inner, names)) is not None:
            yield match[1], arguments
        elif len(names) == 1:
            yield match[1], {names[0]: re.sub(rf"\A{names[0]}\s*=\s*", "", inner)}
        else:
            yield f"write {match[1]}({', '.join(names)}), with text in quotes"


def _closing(text: str, start: int) -> int:
    depth = 1
    for match in _BRACKET.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return -1


def _literals(inner: str, names: list[str]) -> dict[str, Any] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({inner})", mode="eval").body
        if not isinstance(call, ast.Call) or len(call.args) > len(names):
            return None
        nodes = dict(zip(names, call.args, strict=False)) | {str(each.arg): each.value for each in call.keywords}
        return {name: ast.literal_eval(node) for name, node in nodes.items()}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
