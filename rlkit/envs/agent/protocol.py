"""The requests and responses of OpenAI's chat completions."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from rlkit.core.trace import Message
from rlkit.envs.formats import Schema

MODEL = "policy"
# The run's own sampling settings win over the first ones. The rest do not bear on a reply.
_IGNORED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "reasoning_effort", "verbosity"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
)
# Any other option is refused, unless it has a value that changes nothing.
_NEUTRAL = {"n": 1, "repetition_penalty": 1, "response_format": {"type": "text"}, "modalities": ["text"]}


class Refusal(Exception):
    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None, status: int = 400):
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @property
    def hint(self) -> str:
        return (self.tool_calls and self.tool_calls[0].id) or self.reasoning_content or ""


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="allow")
    properties: dict[str, Any] = {}


class _Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: _Parameters | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    messages: list[_Message] = Field(min_length=1)
    model: str = MODEL
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"  # to force a call would change the distribution
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # with text as their content, and the arguments of calls as the client wrote them
    hints: list[str]  # for each message, what may tell apart two replies that say the same
    tools: list[Schema]
    max_calls: int | None
    max_tokens: int | None
    stop: list[str]
    model: str
    stream: bool
    streams_usage: bool

    @classmethod
    def of(cls, data: bytes) -> "ChatRequest":
        try:
            # A tokenizer refuses half a surrogate pair.
            given = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
            body = _Body.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[-1]
            place = ".".join(map(str, first["loc"]))
            raise Refusal(f"{place}: {first['msg']}.", param=str(first["loc"][0])) from None
        except (ValueError, AttributeError, RecursionError):
            raise Refusal("The body is not a JSON object.") from None
        for name, value in (body.model_extra or {}).items():
            if name not in _IGNORED and value != _NEUTRAL.get(name, value and None):
                reason = (
                    f"'{name}' is not supported: replies are trained on, so they are sampled by the run's settings."
                )
                raise Refusal(reason, "unsupported_parameter", name)
        messages = _results_in_order(body.messages)
        return cls(
            [*map(_plain, messages)],
            [message.hint for message in messages],
            [*map(_schema, given["tools"])] if body.tools and body.tool_choice == "auto" else [],
            None if body.parallel_tool_calls else 1,
            body.max_completion_tokens or body.max_tokens,
            [*filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)],
            body.model,
            body.stream,
            bool(body.stream_options.get("include_usage")),
        )


def _results_in_order(messages: list[_Message]) -> list[_Message]:
    """That of their calls, since most templates pair them by place."""
    ordered: list[_Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = (ordered[-1].tool_calls or []) if are_results and ordered else []
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id, len(places)))
    return ordered


def _plain(message: _Message) -> Message:
    content = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
    plain: Message = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return plain | ({"tool_calls": calls} if calls else {})


def _schema(tool: Schema) -> Schema:
    """Some templates need a description and parameters."""
    function = tool["function"]
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    own = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": own}


def completion(
    request: ChatRequest, reasoning: str, content: str, calls: list[Any], is_whole: bool, tokens: tuple[int, int]
) -> dict[str, Any]:
    message: Message = {"role": "assistant", "content": (content or None) if calls else content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        functions = [{"name": name, "arguments": json.dumps(own, ensure_ascii=False)} for name, own in calls]
        message["tool_calls"] = [
            {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": each} for each in functions
        ]
    finish = "tool_calls" if calls else "stop" if is_whole else "length"
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)},
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion, replayed as a stream."""
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": own, "finish_reason": finish}]}
        for own, finish in ((delta, None), ({}, choice["finish_reason"]))
    ]
    if request.streams_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
