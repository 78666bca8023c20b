"""The models of a run, as components reach them through `trace.models`."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from xxhash import xxh3_64_intdigest

from rlkit.core.batching import Batcher, all_of
from rlkit.core.errors import ConfigError, CorruptWeights, RunError, suggest
from rlkit.core.images import Images
from rlkit.core.probes import PROBES, Probe, needed_probes
from rlkit.core.protocols import Inference, Request, Sample, Sampling
from rlkit.core.trace import Branch, Floats, Measure, Message, NamedModel, Said, Tokens, Trace
from rlkit.data.extraction import with_opening
from rlkit.data.templating.rendering import Renderer


class Models(dict[str, NamedModel]):
    def __missing__(self, name: str) -> NamedModel:
        remedy = f"{suggest(name, self)} Or add +models.{name}.path."
        raise ConfigError(f"A component asked for the model '{name}'. {remedy}")


@dataclass(frozen=True)
class ModelLimits:
    """What a model can read."""

    vocabulary: int
    positions: int | None
    refusal: str | None = None  # why it cannot give log-probs

    def check(self, name: str, tokens: Tokens, where: str = "The model ") -> None:
        if self.positions and len(tokens) > self.positions:
            raise RunError(f"{where}'{name}' reads up to {self.positions} tokens, and was given {len(tokens)}.")
        if tokens.max() >= self.vocabulary:
            raise RunError(f"{where}'{name}' has {self.vocabulary} token ids, and was given the id {tokens.max()}.")


@dataclass(frozen=True)
class ChatModel(NamedModel):
    """A local judge. It reads text through its own tokenizer, so it need share nothing with the policy."""

    name: str
    backend: Inference
    renderer: Renderer
    positions: int

    async def chat(self, messages: list[Message], max_tokens: int | None, temperature: float | None) -> Said:
        prompt = np.array(self.renderer.encode(messages, reply_follows=True)[1], np.int32)
        if (room := self.positions - len(prompt)) < 1:
            raise RunError(f"the request has {len(prompt)} tokens, and models.{self.name} reads {self.positions}")
        request = Request(prompt, [xxh3_64_intdigest(prompt.tobytes()) >> 1], min(max_tokens or room, room))
        sampling = Sampling(self.positions, 1.0 if temperature is None else temperature)
        ((answer,),) = await self.backend.generate([request], sampling)
        text = self.renderer.decode(answer.tokens[: -1 if answer.stopped else None])
        return Said(
            with_opening(self.renderer.decode(prompt[-8:]), text), len(prompt) + len(answer.tokens), answer.stopped
        )


class LanguageModel(NamedModel):
    """A model with the policy's tokenizer. Concurrent calls go through it as one batch."""

    def __init__(
        self, name: str, backend: Inference, part: str, renderers: dict[str, Renderer], limits: ModelLimits
    ) -> None:
        """`renderers` are by the name of a source."""
        self.name, self.backend, self.part, self.renderers, self.limits = name, backend, part, renderers, limits
        self._batcher = Batcher(self.score)
        self._probed = {probe: Batcher(partial(self.score, probe=probe)) for probe in PROBES}

    async def logprobs(self, trace: Trace, prompt: list[Message] | None = None) -> list[Floats]:
        if self.part == "critic":
            return await super().logprobs(trace)
        return await self._outputs(trace, prompt)

    async def values(self, trace: Trace) -> list[Floats]:
        return await (self._outputs(trace, None) if self.part == "critic" else super().values(trace))

    async def measure(self, trace: Trace, need: Measure) -> None:
        (probe,) = needed_probes([need])

        async def of(branch: Branch) -> None:
            found = np.zeros((len(branch.mask), len(probe.measures)), np.float32)
            if branch.images and branch.mask.any():
                found[branch.mask] = (await self._probed[probe](Sample.of(branch)))[:, -len(probe.measures) :]
            branch.measured.update(zip(probe.measures, found.T, strict=True))

        if self.name != "policy":
            await super().measure(trace, need)
        await all_of(of(branch) for branch in trace.branches if need not in branch.measured)

    async def score(self, samples: list[Sample], probe: Probe | None = None) -> list[Floats]:
        if self.limits.refusal:
            raise ConfigError(self.limits.refusal)
        for sample in samples:
            self.limits.check(self.name, sample.tokens)
        found = await self.backend.score(self.part, samples, probe)
        if not all(np.isfinite(each).all() for each in found):
            error = CorruptWeights if self.name == "policy" else RunError
            raise error(f"The outputs of '{self.name}' are not finite.")
        return found

    async def _outputs(self, trace: Trace, prompt: list[Message] | None) -> list[Floats]:
        async def of(branch: Branch, tokens: Tokens, images: Images) -> Floats:
            targets, found = np.flatnonzero(branch.mask), np.zeros(len(branch.mask))
            self.limits.check(self.name, tokens, f"On {trace.task.place}, the model ")
            if len(targets):
                shift = len(tokens) - len(branch.tokens)
                found[targets] = await self._batcher(Sample.unweighted(tokens, targets + shift, images))
            return found

        if prompt is None:
            return await all_of(of(branch, branch.tokens, branch.images) for branch in trace.branches)
        return await all_of(of(*context) for context in self._with_prompt(trace, prompt))

    def _with_prompt(self, trace: Trace, prompt: list[Message]) -> list[tuple[Branch, Tokens, Images]]:
        """Each branch with its tokens and images once `prompt` has replaced the task's messages.

        The ending that the two prompts share is left alone, since a template may write it anew in later turns.
        """
        renderer = (self.renderers.get(trace.source) or next(iter(self.renderers.values()))).for_task(trace.task)
        before, after = (renderer.context(own, trace.task.images) for own in (trace.task.messages, prompt))
        old, new = before[1].tolist(), after[1].tolist()
        while len(old) > 1 < len(new) and old[-1] == new[-1]:
            old.pop(), new.pop()
        if any(branch.tokens[: len(old)].tolist() != old or branch.images != before[2] for branch in trace.branches):
            raise ConfigError(
                f"On {trace.task.place}, the environment changed the task's messages, so another prompt cannot "
                "replace them. Leave the task's messages unchanged in the chat."
            )
        return [(b, np.concatenate([new, b.tokens[len(old) :]]).astype(np.int32), after[2]) for b in trace.branches]
