"""Generated word problems that a 135M-parameter model can learn on a laptop."""

import hashlib
import itertools
import random
from typing import Literal

from rlkit.config import registry
from rlkit.core.trace import Task

NAMES = ("Tom", "Anna", "Omar", "Lily", "Ben", "Mia", "Ravi", "Sara")
THINGS = ("apples", "books", "coins", "pens", "marbles", "stickers")
MAX_QUESTIONS = 20_000

# For each level: the amounts to start with, the sizes of a change, and the number of changes.
LEVELS = {
    1: (range(5, 20), range(1, 5), 1),
    2: (range(20, 100), range(5, 20), 1),
    3: (range(40, 100), range(5, 20), 2),
}


@registry.generator("arithmetic")
def arithmetic(split: Literal["train", "eval"], *, level: Literal[1, 2, 3] = 1) -> list[Task]:
    """Someone has A things, and gets or loses B. A fifth of the questions, by hash, are held out.

    Level 1 has A from 5 to 19 and B from 1 to 4, level 2 has two-digit sums, and level 3 has two changes.
    """
    starts, sizes, count = LEVELS[level]
    changes = list(itertools.product([sign * size for size in sizes for sign in (1, -1)], repeat=count))
    tasks = []
    total = len(NAMES) * len(THINGS) * len(starts) * len(changes)
    for index in random.Random(0).sample(range(total), min(total, MAX_QUESTIONS)):
        index, name = divmod(index, len(NAMES))
        index, things = divmod(index, len(THINGS))
        change, start = divmod(index, len(starts))
        question = _question(NAMES[name], THINGS[things], starts[start], changes[change])
        if is_held_out(question) == (split == "eval"):
            tasks.append(Task([{"role": "user", "content": question}], str(starts[start] + sum(changes[change]))))
    return tasks


def _question(name: str, things: str, start: int, changes: tuple[int, ...]) -> str:
    story = ", then ".join(f"gets {change} more" if change > 0 else f"loses {-change}" for change in changes)
    return f"{name} has {start} {things} and {story}. How many {things} {'now' if changes[-1] > 0 else 'are left'}?"


def is_held_out(question: str) -> bool:
    return int.from_bytes(hashlib.sha256(question.encode()).digest()[:8]) % 5 == 0
