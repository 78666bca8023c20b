"""Finding the tool calls in a reply. Nothing in it is executed."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

Call = tuple[str, dict[str, Any]] | str  # a name and arguments, or what is wrong with it

_HERMES = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_BRACKET = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]""")  # strings match, so as to be passed over


def hermes_calls(text: str) -> Iterator[Call]:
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


def plain_calls(text: str, parameters: dict[str, list[str]]) -> Iterator[Call]:
    """`name(arguments)`, with Python's literals. A tool of one parameter also takes bare text."""
    opening, position = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, parameters))})\("), 0
    while match := opening.search(text, position):
        if (position := _closing(text, match.end())) < 0:
            yield f"the call to {match[1]} lacks its closing bracket"
            return
        names, inner = parameters[match[1]], text[match.end() : position].strip()
        if (arguments := _literals(inner, names)) is not None:
            yield match[1], arguments
        elif len(names) == 1:
            yield match[1], {names[0]: re.sub(rf"\A{names[0]}\s*=\s*", "", inner)}
        else:
            yield f"write {match[1]}({', '.join(names)}), with text in quotes"


def _closing(text: str, start: int) -> int:
    depth = 1
    for match in _BRACKET.finditer(text, start):
        if not (depth := depth + (match[0] == "(") - (match[0] == ")")):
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
