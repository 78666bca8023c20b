"""A model behind an OpenAI-compatible server that takes and returns token ids, as vLLM's does."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np

from rlkit.config.settings import NamedModelSettings
from rlkit.core.batching import all_of
from rlkit.core.errors import ConfigError, RunError, suggest
from rlkit.core.hub import Unavailable
from rlkit.core.probes import Probe
from rlkit.core.protocols import BatchLimits, Completion, Request, Sample, Sampling
from rlkit.core.trace import Floats

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30
_PASSING = (408, 429, 500, 502, 503, 504)
_PROBE = "A tokenizer's test: 12,345.67 naïve 数学\n\n  end"
# The server takes whatever a request leaves out from the checkpoint's generation config.
_UNSHAPED = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Endpoint:
    def __init__(self, name: str, settings: NamedModelSettings, stop_ids: frozenset[int]) -> None:
        assert settings.url
        self.key, self.settings, self.stop_ids = f"models.{name}", settings, stop_ids
        self.url, self.served = settings.url.rstrip("/"), settings.served_name or settings.path
        self._secret = os.environ.get(settings.key_env or "", "").strip()
        if settings.key_env and not (self._secret.isascii() and self._secret.isprintable() and self._secret):
            raise ConfigError(f"{self.key}.key_env: the environment variable that it names is not set, or is no key.")
        self._headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        self._places = asyncio.Semaphore(settings.max_requests)
        self._tls = httpx.create_ssl_context()  # each call has a client, and reading the certificates is slow

    def check(self, tokenizer: Any) -> None:
        """That it is there, serves the model, and has this tokenizer, as far as it will say."""
        try:
            with httpx.Client(headers=self._headers, timeout=min(self.settings.timeout, 10)) as client:
                listing = client.get(f"{self.url}/models")
                if listing.status_code != 200:
                    raise ConfigError(f"{self.key}.url: {self._refusal(listing)} Check it, and {self.key}.key_env.")
                with self._expecting("a list of models"):
                    names = [str(model["id"]) for model in listing.json()["data"]]
                if self.served not in names:
                    raise ConfigError(
                        f"{self.key}.served_name: the server has no '{self.served}'. {suggest(self.served, names)}"
                    )
                body = {"model": self.served, "prompt": _PROBE, "add_special_tokens": False}
                probed = client.post(f"{self.url.removesuffix('/v1')}/tokenize", json=body)
        except httpx.HTTPError as error:
            raise Unavailable(f"{self.key}.url: cannot reach {self.url}: {self._cause(error)}") from None
        with self._expecting("token ids"):
            if probed.is_success and probed.json()["tokens"] != tokenizer.encode(_PROBE, add_special_tokens=False):
                raise ConfigError(f"{self.key}: the server's tokenizer differs from the policy's.")

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        common: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p, **_UNSHAPED}
        common |= {"stop_token_ids": sorted(self.stop_ids), "return_token_ids": True}
        if self.settings.logprobs:
            common["logprobs"] = 0
        bodies = [
            {"prompt": request.prompt.tolist(), "seed": seed, "max_tokens": request.limit(sampling), **common}
            for request in requests
            for seed in request.seeds
        ]
        places = [(request, place) for request in requests for place in range(len(request.seeds))]

        def reported(index: int, choice: Any) -> Completion:
            request, place = places[index]
            request.on_reply(place, completion := self._completion(choice))
            return completion

        completions = iter(await self._choices(bodies, reported))
        return [[next(completions) for _ in request.seeds] for request in requests]

    def end_session(self, session: int) -> None:
        """The server looks after its own cache."""

    async def score(self, model: str, samples: list[Sample], probe: Probe | None = None) -> list[Floats]:
        prompts = [sample.tokens[: sample.targets[-1] + 1].tolist() for sample in samples]
        choices = await self._choices([{"prompt": own, "max_tokens": 1, "prompt_logprobs": 0} for own in prompts])
        with self._expecting("`prompt_logprobs`"):
            return [
                np.array([choice["prompt_logprobs"][t][str(prompt[t])]["logprob"] for t in sample.targets], np.float32)
                for sample, prompt, choice in zip(samples, prompts, choices, strict=True)
            ]

    async def resize(self, limits: BatchLimits) -> None:
        """The server looks after its own memory."""

    def _completion(self, choice: Any) -> Completion:
        with self._expecting("`token_ids`"):
            tokens, stopped = np.array(choice["token_ids"], np.int32), choice["finish_reason"] == "stop"
            logprobs: Floats = np.zeros(tokens.shape[0], np.float32)
        if choice["finish_reason"] not in ("stop", "length"):  # what it has so far would pass for a reply
            raise RunError(f"{self.key}: the server ended a request early ({choice['finish_reason']}).")
        if self.settings.logprobs:
            with self._expecting(f"log-probs (if it has none, set {self.key}.logprobs=false)"):
                logprobs = np.array([float(each) for each in choice["logprobs"]["token_logprobs"]], np.float32)
                logprobs = logprobs.reshape(tokens.shape)
        if not len(tokens):
            raise RunError(f"{self.key}: the server sampled no token.")
        return Completion(tokens, logprobs, stopped)

    async def _choices(
        self, bodies: list[dict[str, Any]], read: Callable[[int, Any], Any] = lambda _, choice: choice
    ) -> list[Any]:
        """What `read` makes of each body's index and answer, as soon as that arrives."""

        async def choice(index: int, body: dict[str, Any]) -> Any:
            async with self._places:
                response = await self._post(client, {"model": self.served, **body})
            with self._expecting("a completion"):
                found = response.json()["choices"][0]
            return read(index, found)

        unlimited = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(headers=self._headers, timeout=None, limits=unlimited, verify=self._tls) as client:
            return await all_of(choice(index, body) for index, body in enumerate(bodies))

    async def _post(self, client: httpx.AsyncClient, body: dict[str, Any]) -> httpx.Response:
        for attempt in range(self.settings.retries + 1):
            await asyncio.sleep(min(FIRST_PAUSE_SECONDS * (2**attempt - 1), LONGEST_PAUSE_SECONDS))
            try:
                async with asyncio.timeout(self.settings.timeout):
                    response = await client.post(f"{self.url}/completions", json=body)
            except TimeoutError:
                problem = f"No answer came in {self.settings.timeout:g} s ({self.key}.timeout)."
            except httpx.HTTPError as error:
                problem = self._cause(error)
            else:
                if response.is_success:
                    return response
                problem = self._refusal(response)
                if response.status_code not in _PASSING:
                    break
        raise RunError(f"{self.key}: {self.url} failed, at try {attempt + 1}. {problem}")

    def _refusal(self, response: httpx.Response) -> str:
        return f"The server answered {response.status_code}: {self._without_the_key(response.text)[:300]!r}."

    def _cause(self, error: Exception) -> str:
        return self._without_the_key(f"{type(error).__name__}: {error}")

    def _without_the_key(self, text: str) -> str:
        return text.replace(self._secret, "[key]") if self._secret else text

    @contextmanager
    def _expecting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError):
            raise RunError(f"{self.key}: the server at {self.url} did not return {subject}.") from None
