"""Generated images that a 256M-parameter model can learn to read on a laptop."""

import random
import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from rlkit.config import registry
from rlkit.core.images import Image
from rlkit.core.trace import Task, Trace

COLOURS = {
    "red": "#e01818",
    "green": "#18a028",
    "blue": "#1840e0",
    "yellow": "#f5dc00",
    "purple": "#8820b0",
    "orange": "#ff8800",
}
KINDS = ("circle", "square", "triangle")
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CELLS, CELL_PIXELS = 3, 80  # along each side
SIZES = {"train": 800, "eval": 200}


@registry.generator("shapes")
def shapes(
    split: Literal["train", "eval"], *, most: Annotated[int, Field(ge=2, le=6)] = 5, shuffled: bool = False
) -> list[Task]:
    """Shapes of two colours on a grid, and a question on a colour or a count of up to `most`.

    `shuffled` gives each question another's image, which shows how much of the accuracy needs none.
    """
    rng = random.Random(split)
    tasks = [_task(rng, most) for _ in range(SIZES[split])]
    if not shuffled:
        return tasks
    return [replace(task, images=tasks[index - 1].images) for index, task in enumerate(tasks)]


def _named(trace: Trace) -> str | None:
    words = (str(NUMBERS.index(w)) if w in NUMBERS else w for w in re.findall(r"[a-z]+|\d+", trace.response.lower()))
    found = {word for word in words if (word.isdigit() if trace.task.answer.isdigit() else word in COLOURS)}
    return found.pop() if len(found) == 1 else None


@registry.reward("shapes", answer=_named)
def names_the_answer(trace: Trace) -> float:
    """1 if the response names the gold number or colour and no other. A number may be a word."""
    return float(_named(trace) == trace.task.answer)


def _task(rng: random.Random, most: int) -> Task:
    (colour, other_colour), (kind, other_kind) = rng.sample(list(COLOURS), 2), rng.sample(KINDS, 2)
    count, others = rng.randint(1, most), rng.randint(1, 3)
    question, answer = rng.choice(
        [
            (f"How many {colour} shapes are there?", str(count)),
            (f"How many shapes are not {other_colour}?", str(count)),
            (f"What colour are the shapes that are not {other_kind}s?", colour),
        ]
    )
    image = _drawn(rng, [(kind, colour)] * count + [(other_kind, other_colour)] * others)
    return Task([{"role": "user", "content": question}], answer, images=(image,))


def _drawn(rng: random.Random, things: list[tuple[str, str]]) -> Image:
    import PIL.Image
    import PIL.ImageDraw

    pen = PIL.ImageDraw.Draw(image := PIL.Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white"))
    for (kind, colour), cell in zip(things, rng.sample(range(CELLS**2), len(things)), strict=True):
        x, y = ((place + 0.5) * CELL_PIXELS + rng.randint(-6, 6) for place in divmod(cell, CELLS))
        radius = rng.randint(24, 30)
        if kind == "circle":
            pen.circle((x, y), radius, COLOURS[colour])
        else:
            pen.regular_polygon((x, y, radius + 3), 4 if kind == "square" else 3, fill=COLOURS[colour])
    return Image.of(image)
