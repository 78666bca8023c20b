"""Whether a final answer equals the gold."""

import re
from decimal import Decimal

from rlkit.tasks.rewards import prose
from rlkit.tasks.rewards.extraction import MAX_ANSWER_CHARACTERS, final_answers, gold_answer, undressed
from rlkit.tasks.rewards.math_pool import shared_pool

TIME_LIMIT = 5.0  # seconds, for one comparison
_BASE = re.compile(r"\d_\{?(\d+)\}?$")


def verify_math(response: str, answer: str) -> bool:
    """Whether the response's final answer equals `answer` mathematically. It may be called from any thread.

    The final answer is the last box, `####`, `Answer:`, `A:` or `<answer>` outside any thinking block. A response
    without one is wrong, as is a hedge between several, and one that takes more than 5 seconds to compare.
    """
    return bool(judge(response, gold_answer(str(answer))))


def judge(response: str, gold: str, seconds: float = TIME_LIMIT) -> bool | None:
    """None if time ran out. Several answers are right only as the gold's own list, or as forms of one value."""
    given, gold = final_answers(response), undressed(gold)
    if not given or not gold or len(gold) > MAX_ANSWER_CHARACTERS:
        return False
    together = _equal(", ".join(given), gold, seconds)
    return together if together is not False or len(given) == 1 else all(_equal(x, gold, seconds) for x in given)


def is_readable(gold: str) -> bool:
    gold = undressed(gold)
    if prose.stated_number(gold) is not None or prose.as_words(gold):
        return True
    return 0 < len(gold) <= MAX_ANSWER_CHARACTERS and bool(shared_pool().ask(gold, None, TIME_LIMIT))


def _equal(given: str, gold: str, seconds: float) -> bool | None:
    """What math-verify would get wrong is settled here first; so are plain numbers, for speed."""
    if given == gold:
        return True
    if words := prose.as_words(gold):  # as maths, "on" is o times n, which is "no"
        return prose.as_words(given) == words
    if (value := prose.stated_number(gold)) is not None:
        if (stated := prose.stated_number(given)) is not None:
            return stated == value or _as_share(given, stated) == _as_share(gold, value)
        if prose.is_several(given) or prose.is_a_product(given):
            return False
        gold = format(value, "f")
    bases = [_BASE.search(text) for text in (given, gold)]
    if (
        prose.has_qualifiers(given, beyond=gold)
        or not _is_balanced(given)
        or (all(bases) and len({b[1] for b in bases if b}) > 1)
    ):
        return False
    return shared_pool().ask(gold, prose.maths_in(given), seconds)


def _as_share(text: str, number: Decimal) -> Decimal:
    return number / 100 if "%" in text or "percent" in text else number


def _is_balanced(text: str) -> bool:
    """Or it could close the box that the worker puts around it."""
    depth = 0
    for brace in re.findall(r"\\.|[{}]", text):
        if (depth := depth + {"{": 1, "}": -1}.get(brace, 0)) < 0:
            return False
    return depth == 0
