"""Where a task's images go: in its messages, and then among its tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlkit.core.errors import ConfigError
from rlkit.core.images import MARKER, Image, Images, ImageSpan
from rlkit.core.trace import Message, Task, Tokens

SHOWN = "images"  # a message's key: for each of its first markers, the index of an image. Any other marker is text.


class Expander(Protocol):
    placeholder: int

    def expansion(self, image: Image) -> Tokens:
        """The tokens that take the place of the one that a chat template writes."""


def with_placeholders(task: Task) -> Task:
    if not task.images:
        return task
    messages, numbers = [dict(message) for message in task.messages], count()
    if (places := sum(message["content"].count(MARKER) for message in messages)) not in (0, len(task.images)):
        raise ConfigError(
            f"with task.prompt_template and task.system_prompt, the prompt has {places} places for an "
            f"image ({MARKER}), and the row has {len(task.images)}."
        )
    if not places:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = MARKER * len(task.images) + first["content"]
    for message in messages:
        if marks := message["content"].count(MARKER):
            message[SHOWN] = list(islice(numbers, marks))
    return replace(task, messages=messages)


def as_parts(texts: list[str]) -> list[dict[str, Any]]:
    """A message's content for a vision-language model's template, from the texts around its images."""
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return [part for part in parts if part.get("text") != ""] or parts


def shown_in(messages: list[Message], images: Sequence[Image]) -> list[Image]:
    return [images[i] for m in messages for i in m.get(SHOWN, ())[: m["content"].count(MARKER)]] if images else []


def expanded(tokens: Tokens, images: list[Image], expander: Expander | None) -> tuple[Tokens, NDArray[np.intp], Images]:
    """The tokens with their placeholders expanded, the index that each one had, and where the images lie."""
    if not images:
        return tokens, np.arange(len(tokens)), ()
    if expander is None:
        raise ConfigError(
            "it has an image, and rlkit cannot give images to this model. Use a VLM such as model=smolvlm_256m, "
            "or leave the images out with task.image_key=false."
        )
    places = np.flatnonzero(tokens == expander.placeholder)
    if len(places) != len(images):
        raise ConfigError(f"the model's chat template writes {len(places)} placeholders for {len(images)} images.")
    runs, repeats = [expander.expansion(image) for image in images], np.ones(len(tokens), np.intp)
    repeats[places] = [len(run) for run in runs]
    tokens, stops = tokens.repeat(repeats), repeats.cumsum()[places].tolist()
    for run, stop in zip(runs, stops, strict=True):
        tokens[stop - len(run) : stop] = run
    placed = (ImageSpan(image, stop - len(run), stop) for image, run, stop in zip(images, runs, stops, strict=True))
    return tokens, np.arange(len(repeats)).repeat(repeats), tuple(placed)
