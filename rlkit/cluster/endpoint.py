"""A model behind an OpenAI-compatible server that takes and returns token ids, as vLLM's does."""

from collections.abc import Callable
from typing import Any

import httpx
import numpy as np

from rlkit.cluster.server import Server
from rlkit.config.settings import NamedModelSettings
from rlkit.core.batching import all_of
from rlkit.core.errors import ConfigError, RunError, suggest
from rlkit.core.hub import Unavailable
from rlkit.core.probes import Probe
from rlkit.core.protocols import BatchLimits, Completion, Request, Sample, Sampling
from rlkit.core.trace import Floats

_PROBE = "A tokenizer's test: 12,345.67 naïve 数学\n\n  end"
# The server takes whatever a request leaves out from the checkpoint's generation config.
_UNSHAPED = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Endpoint(Server):
    def __init__(self, name: str, settings: NamedModelSettings, stop_ids: frozenset[int]) -> None:
        super().__init__(name, settings)
        self.stop_ids = stop_ids

    def check(self, tokenizer: Any) -> None:
        """That it is there, serves the model, and has this tokenizer, as far as it will say."""
        try:
            with httpx.Client(headers=self.headers, timeout=min(self.settings.timeout, 10)) as client:
                listing = client.get(f"{self.url}/models")
                if listing.status_code != 200:
                    raise ConfigError(f"{self.key}.url: {self.refusal(listing)} Check it, and {self.key}.key_env.")
                with self.expecting("a list of models"):
                    names = [str(model["id"]) for model in listing.json()["data"]]
                if self.served not in names:
                    raise ConfigError(
                        f"{self.key}.served_name: the server has no '{self.served}'. {suggest(self.served, names)}"
                    )
                body = {"model": self.served, "prompt": _PROBE, "add_special_tokens": False}
                probed = client.post(f"{self.url.removesuffix('/v1')}/tokenize", json=body)
        except httpx.HTTPError as error:
            raise Unavailable(f"{self.key}.url: cannot reach {self.url}: {self.cause(error)}") from None
        with self.expecting("token ids"):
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
        with self.expecting("`prompt_logprobs`"):
            return [
                np.array([choice["prompt_logprobs"][t][str(prompt[t])]["logprob"] for t in sample.targets], np.float32)
                for sample, prompt, choice in zip(samples, prompts, choices, strict=True)
            ]

    async def resize(self, limits: BatchLimits) -> None:
        """The server looks after its own memory."""

    def _completion(self, choice: Any) -> Completion:
        with self.expecting("`token_ids`"):
            tokens, stopped = np.array(choice["token_ids"], np.int32), choice["finish_reason"] == "stop"
            logprobs: Floats = np.zeros(tokens.shape[0], np.float32)
        if choice["finish_reason"] not in ("stop", "length"):  # what it has so far would pass for a reply
            raise RunError(f"{self.key}: the server ended a request early ({choice['finish_reason']}).")
        if self.settings.logprobs:
            with self.expecting(f"log-probs (if it has none, set {self.key}.logprobs=false)"):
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
            response = await self.post(client, "completions", body)
            with self.expecting("a completion"):
                found = response.json()["choices"][0]
            return read(index, found)

        async with self.client() as client:
            return await all_of(choice(index, body) for index, body in enumerate(bodies))
