"""A prompt cell as chat messages, and a tools cell as schemas, in the form that chat templates take."""

import json
import re
from typing import Any

from rlkit.core.images import MARKER
from rlkit.core.trace import Message
from rlkit.data.readers.rows import RowError, embedded

ROLES = ("system", "developer", "user", "assistant", "tool")
# ShareGPT's names, as LLaMA-Factory extends them.
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "function": "tool"}
_LISTED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_listed(cell: Any) -> Any:
    """The list of messages that a text cell spells out, or else the cell."""
    if not (isinstance(cell, str) and _LISTED.match(cell)):
        return cell
    if isinstance(listed := embedded(cell), str):
        raise RowError("looks like a list of messages, but is not valid JSON. Save the data as JSONL or Parquet.")
    return listed


def read_chat(cell: Any) -> list[Message]:
    if isinstance(cell := as_listed(cell), str):
        return [{"role": "user", "content": cell}]
    if not isinstance(cell, list):
        raise RowError(f"must be text or a list of messages, not {cell!r:.60}.")
    return [_message(message) for message in cell]


def read_messages(cell: Any) -> list[Message]:
    """A prompt: a chat that a reply follows."""
    messages = read_chat(cell)
    if messages[-1]["role"] == "assistant":
        raise RowError(
            "ends with an assistant's message, which would show the model the answer. Remove that turn, or train on "
            "whole chats with algorithm=sft."
        )
    if not messages[-1]["content"].strip():
        raise RowError("ends with an empty message.")
    return messages


def read_tools(cell: Any) -> tuple[dict[str, Any], ...]:
    """The JSON schemas in a cell. A column of that name that holds something else gives none."""
    listed = embedded(cell)
    if isinstance(listed, str) and re.match(r"\s*\[\s*\{", listed):
        raise RowError("looks like a list of tools, but is not valid JSON.")
    tools = [embedded(tool) for tool in listed] if isinstance(listed, list) else [listed]
    if not all(isinstance(tool, dict) and tool_name(tool) for tool in tools):
        return ()
    return tuple(map(_without_nulls, tools))


def tool_name(tool: dict[str, Any]) -> str | None:
    """The name in a schema or in a call, with or without OpenAI's `function` around it."""
    name = (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")
    return name if isinstance(name, str) else None


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _message(message: Any) -> Message:
    if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message["from"].lower(), message.get("value")) | {"weight": message.get("weight")}
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise RowError(f"must hold messages whose role is one of {', '.join(ROLES)}, not {message!r:.60}.")
    # Parquet gives each message every key that any has, as null.
    found = {key: value for key, value in message.items() if value is not None}
    if calls := embedded(found.pop("tool_calls", None) or found.pop("function_call", None)):
        found = {"content": "", **found, "tool_calls": _tool_calls(calls)}
    content = found.get("content")
    if found["role"] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):  # some templates render a list of parts as an empty message
        texts = [MARKER if is_image(part) else isinstance(part, dict) and part.get("text") for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise RowError("has a message part that is neither text nor an image.")
        content = "".join(map(str, texts))
    if not isinstance(content, str):
        raise RowError(f"has a message without text content: {message!r:.60}.")
    return {**found, "content": content}


def _from_sharegpt(speaker: str, value: Any) -> Message:
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": value}
    return {"role": _SPEAKERS.get(speaker, speaker), "content": value}


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    """OpenAI's API gives the arguments as JSON text, which a template would put in quotes a second time."""
    calls = []
    for call in given if isinstance(given, list) else [given]:
        if not (isinstance(call, dict) and tool_name(call)):
            raise RowError(f"has a tool call without a name: {call!r:.60}.")
        call = _without_nulls(call if isinstance(call.get("function"), dict) else {"function": call})
        arguments = embedded(call["function"].get("arguments", {}))
        calls.append({"type": "function", **call, "function": {**call["function"], "arguments": arguments}})
    return calls


def _without_nulls(value: Any) -> Any:
    """In Parquet each tool has every other tool's parameters, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
