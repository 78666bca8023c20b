"""Requests to an OpenAI-compatible server: a bounded number at once, with retries, and a key that is never shown."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from rlkit.config.settings import NamedModelSettings
from rlkit.core.errors import ConfigError, RunError
from rlkit.core.trace import Message, NamedModel, Said

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30
LONGEST_ASKED_PAUSE = 300  # seconds. A server that asks for more has run out of quota
CHAT_SECONDS = 120  # for a request, unless set: there must be time to retry within a reward's own limit
_PASSING = (408, 429, 500, 502, 503, 504, 529)


class Server:
    def __init__(self, name: str, settings: NamedModelSettings) -> None:
        assert settings.url
        self.key, self.settings = f"models.{name}", settings
        self.url, self.served = settings.url.rstrip("/"), settings.served_name or settings.path
        self._secret = os.environ.get(settings.key_env or "", "").strip()
        if settings.key_env and not (self._secret.isascii() and self._secret.isprintable() and self._secret):
            raise ConfigError(f"{self.key}.key_env: the environment variable that it names is not set, or is no key.")
        self.headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        self._places = asyncio.Semaphore(settings.max_requests)
        self._tls = httpx.create_ssl_context()  # each call has a client, and reading the certificates is slow

    def client(self) -> httpx.AsyncClient:
        unlimited = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(headers=self.headers, timeout=None, limits=unlimited, verify=self._tls)

    async def post(self, client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> httpx.Response:
        """A request keeps its place while it pauses, so a server that is overloaded gets no others instead."""
        async with self._places:
            asked = 0.0
            for attempt in range(self.settings.retries + 1):
                await asyncio.sleep(max(asked, min(FIRST_PAUSE_SECONDS * (2**attempt - 1), LONGEST_PAUSE_SECONDS)))
                try:
                    async with asyncio.timeout(self.settings.timeout):
                        response = await client.post(f"{self.url}/{route}", json={"model": self.served, **body})
                except TimeoutError:
                    problem = f"No answer came in {self.settings.timeout:g} s ({self.key}.timeout)."
                except httpx.HTTPError as error:
                    problem = self.cause(error)
                else:
                    if response.is_success:
                        return response
                    problem, asked = self.refusal(response), _retry_after(response)
                    if asked > LONGEST_ASKED_PAUSE:
                        problem += f" It asks for a pause of {asked:.0f} s."
                    if response.status_code not in _PASSING or asked > LONGEST_ASKED_PAUSE:
                        break
        raise RunError(f"{self.key}: {self.url} failed, at try {attempt + 1}. {problem}")

    def refusal(self, response: httpx.Response) -> str:
        return f"The server answered {response.status_code}: {self.without_the_key(response.text)[:300]!r}."

    def cause(self, error: Exception) -> str:
        return self.without_the_key(f"{type(error).__name__}: {error}")

    def without_the_key(self, text: str) -> str:
        """A very short one is a dummy for a local server, and may be part of any text."""
        return text.replace(self._secret, "[key]") if len(self._secret) >= 6 else text

    @contextmanager
    def expecting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RunError(f"{self.key}: the server at {self.url} did not return {subject}.") from None


class ChatServer(NamedModel):
    """A model behind `/chat/completions`, which is all that it needs of the server."""

    def __init__(self, name: str, settings: NamedModelSettings) -> None:
        timeout = settings.timeout if "timeout" in settings.model_fields_set else CHAT_SECONDS
        self.server = Server(name, settings.model_copy(update={"timeout": timeout}))

    async def chat(self, messages: list[Message], max_tokens: int | None, temperature: float | None) -> Said:
        options = {"max_tokens": max_tokens, "temperature": temperature}
        body = {"messages": messages} | {name: value for name, value in options.items() if value is not None}
        async with self.server.client() as client:
            response = await self.server.post(client, "chat/completions", body)
        with self.server.expecting("a chat completion"):
            found = response.json()
            choice, usage = found["choices"][0], found.get("usage") or {}
            tokens = usage.get("total_tokens") or usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
            text = self.server.without_the_key(choice["message"].get("content") or "")
            return Said(text, int(tokens), choice.get("finish_reason") not in ("length", "abort"))


def _retry_after(response: httpx.Response) -> float:
    """The header holds seconds or a date."""
    given = response.headers.get("retry-after", "").strip()
    with suppress(ValueError, TypeError):
        is_seconds = given.replace(".", "", 1).isdigit()
        return float(given) if is_seconds else (parsedate_to_datetime(given) - datetime.now(UTC)).total_seconds()
    return 0.0
