"""From the turns of an episode to its branches, token for token."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlkit.core.images import Image, Images
from rlkit.core.protocols import Completion
from rlkit.core.trace import Branch, Message, Role, Tokens
from rlkit.data.templating.image_tokens import expanded, shown_in
from rlkit.data.templating.rendering import Renderer

NOBODY = -1


@dataclass(frozen=True, eq=False)
class Transcript:
    """A text and the tokens that stand for it, which for a reply are the ones that were sampled."""

    text: str
    tokens: Tokens
    roles: NDArray[np.uint8]
    origins: NDArray[np.int64]  # the `id` of the observation that a token is from, or NOBODY
    messages: tuple[Message, ...]  # holding them keeps those ids their own
    images: Images = ()

    @classmethod
    def of(
        cls, text: str, tokens: Tokens, messages: tuple[Message, ...], role: Role = Role.PROMPT, images: Images = ()
    ) -> "Transcript":
        return cls(text, tokens, np.full(len(tokens), role, np.uint8), np.full(len(tokens), NOBODY), messages, images)

    def __add__(self, other: "Transcript") -> "Transcript":
        tokens, roles, origins = (np.r_[getattr(self, f), getattr(other, f)] for f in ("tokens", "roles", "origins"))
        images = self.images + tuple(placed.moved(len(self.tokens)) for placed in other.images)
        return Transcript(self.text + other.text, tokens, roles, origins, self.messages + other.messages, images)


@dataclass(frozen=True, eq=False)
class Turn:
    place: tuple[tuple[int, ...], int]  # its chat's line of forks, and its number there
    previous: "Turn | None"
    context: Transcript
    completion: Completion
    message: Message
    spent: int  # sampled tokens of its chat, up to its own last

    def continuations(self, renderer: Renderer) -> list[Transcript]:
        """The context and the reply, without its stop token and with it."""
        tokens = self.completion.tokens
        said, stop = np.split(tokens, [-1 if self.completion.stopped else len(tokens)])
        spoken = self.context + Transcript.of(renderer.decode(said), said, (self.message,), Role.ASSISTANT)
        return [spoken, spoken + Transcript.of(renderer.decode(stop), stop, (), Role.ASSISTANT)]


def transcribe(
    renderer: Renderer, messages: list[Message], given: list[Message], turns: list[Turn], images: tuple[Image, ...] = ()
) -> Transcript:
    """The context of the next reply. As far as the template leaves earlier turns as they were, it has their tokens.

    `given` are the task's own messages. Any other that is not the assistant's is an observation.
    """
    present, prompt = {id(message) for message in messages}, {id(message) for message in given}
    added = [index for index, message in enumerate(messages) if id(message) not in prompt]
    observations = {index for index in added if messages[index]["role"] != "assistant"}
    pieces = renderer.render(messages, observations)
    text, base = "".join(pieces), Transcript.of("", np.zeros(0, np.int32), ())
    for turn in sorted((turn for turn in turns if id(turn.message) in present), key=lambda t: -len(t.context.text)):
        if matches := [known for known in turn.continuations(renderer) if text.startswith(known.text)]:
            base = matches[-1]
            break

    tokens, starts, ends = renderer.tokenise(pieces, len(base.text))
    tokens, former, placed = expanded(tokens, shown_in(messages, images)[len(base.images) :], renderer.expander)
    starts, ends, covered = starts[former], ends[former], {id(message) for message in base.messages}
    uncovered = tuple(message for message in messages if id(message) not in covered)
    rest = Transcript.of(text[len(base.text) :], tokens, uncovered, images=placed)
    for index in (index for index in added if id(messages[index]) not in covered):
        start, end = renderer.span(messages, observations, index, text)
        within = (starts < end) & (ends > start)
        rest.roles[within] = Role[messages[index]["role"].upper()]
        rest.origins[within] = id(messages[index]) if index in observations else NOBODY
    return base + rest


def branches_of(turns: list[Turn]) -> list[Branch]:
    """A turn extends the branch that ends with the turn before it, if its context begins with all of that branch."""
    branches: list[Branch] = []
    tips: dict[Turn | None, int] = {}
    seen = {NOBODY}
    for turn in sorted(turns, key=lambda turn: turn.place):
        context, size = turn.context, len(turn.context.tokens)
        branch = Branch.reply(context.tokens, turn.completion.tokens, turn.completion.logprobs, context.images)
        branch.roles[:size], branch.observed[:size] = context.roles, ~np.isin(context.origins, list(seen))
        seen.update(np.unique(context.origins).tolist())
        old = branches[tips[turn.previous]] if turn.previous in tips else None
        if old and np.array_equal(context.tokens[: len(old.tokens)], old.tokens):
            for name in ("mask", "logprobs", "observed"):
                getattr(branch, name)[: len(old.tokens)] = getattr(old, name)
            tips[turn] = tips.pop(turn.previous)
            branches[tips[turn]] = branch
        else:
            tips[turn] = len(branches)
            branches.append(branch)
    return branches
