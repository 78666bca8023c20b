"""The HTTP server, on loopback. One serves all of a process's episodes, and tells them apart by their keys."""

import asyncio
import hashlib
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from aiohttp import web

from rlkit.envs.agent.protocol import MODEL, ChatRequest, Refusal, events
from rlkit.envs.agent.session import Session
from rlkit.envs.tools import event_loop

MAX_BODY_BYTES = 16 << 20


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)


@dataclass
class _Asked:
    body: bytes  # its digest
    reply: Future[dict[str, Any]]
    request: web.Request | None  # until it has been delivered

    @property
    def is_abandoned(self) -> bool:
        return self.request is not None and self.request.transport is None


_open: dict[str, tuple[Session, list[_Asked]]] = {}


@contextmanager
def endpoint_of(session: Session) -> Iterator[Endpoint]:
    """Its key dies with this block."""
    _open[key := f"rlkit-{secrets.token_urlsafe(24)}"] = session, []
    try:
        yield Endpoint(_base_url(), key)
    finally:
        del _open[key]


@cache
def _base_url() -> str:
    listening = socket.create_server(("127.0.0.1", 0))

    async def start() -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", _handle)
        await (runner := web.AppRunner(application, access_log=None)).setup()
        await web.SockSite(runner, listening, backlog=4096).start()

    asyncio.run_coroutine_threadsafe(start(), event_loop("endpoint")).result()
    return f"http://127.0.0.1:{listening.getsockname()[1]}/v1"


async def _handle(request: web.Request) -> web.Response:
    try:
        if not (found := _open.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
            raise Refusal("The key is wrong, or its episode has ended.", "invalid_api_key", status=401)
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlkit"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            raise Refusal("Only /v1/chat/completions and /v1/models are served.", "unknown_url", status=404)
        return await _complete(request, *found)
    except Refusal as refusal:
        return web.json_response(refusal.body, status=refusal.status)


async def _complete(request: web.Request, session: Session, earlier: list[_Asked]) -> web.Response:
    """A retry gets the reply of its first try, so that no turn is trained on that the agent never saw."""
    try:
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(f"The body exceeds {MAX_BODY_BYTES >> 20} MiB.", "request_too_large", status=413) from None
    chat_request, body = ChatRequest.of(data), hashlib.sha256(data).digest()
    alike = [each for each in reversed(earlier) if each.body == body]
    is_a_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    asked = next((each for each in alike if each.is_abandoned), alike[0] if alike and is_a_retry else None)
    if not asked:
        reply = asyncio.run_coroutine_threadsafe(session.complete(chat_request), session.loop)
        earlier.append(asked := _Asked(body, reply, request))
    asked.request = request
    await asyncio.wait([replied := asyncio.wrap_future(asked.reply)])
    if asked.request is request and not asked.is_abandoned:
        asked.request = None
    if replied.cancelled():
        raise Refusal("The episode has ended.", "episode_over")
    if chat_request.stream:
        return web.Response(text="".join(events(chat_request, replied.result())), content_type="text/event-stream")
    return web.json_response(replied.result())
