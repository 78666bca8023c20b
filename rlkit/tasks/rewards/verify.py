"""Whether a final answer equals the gold."""

import re
from decimal import Decimal
from itertools import pairwise

from rlkit.tasks.rewards.extraction import MAX_ANSWER_CHARACTERS, final_answer, gold_answer, undressed
from rlkit.tasks.rewards.math_pool import shared_pool

TIME_LIMIT = 5.0  # seconds, for one comparison

# A minus is a sign only where it does not follow a number or word, as it does in "9-4".
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)", re.ASCII)
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_CURRENCY = re.compile(r"\\?[$€£¥]")
_WORDS = re.compile(r"(?:[\s.,:;!'\u2019()*_`]|[^\W\d_]{2,}+|\b[aAI]\b|(?<=['\u2019])[st]\b)*+")
_HEDGES = r"or|not|no|nor|never|cannot|\w+n['\u2019]t|maybe|perhaps|possibly|either|between|than|least|most|except"
_CHANGES = r"negative|minus|plus|times|half|twice|root|sqrt|squared|cubed|factorial|pi|log|ln|sin|cos|tan|percent"
_AMOUNTS = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|(?:dozen|hundred|thousand|[mb]illion|third|quarter)s?"
)
_NOT_JUST_WORDS = re.compile(rf"\b(?:{_HEDGES}|{_CHANGES}|{_AMOUNTS})\b", re.IGNORECASE)


def verify_math(response: str, answer: str) -> bool:
    """Whether the response's final answer equals `answer` mathematically. It may be called from any thread.

    The final answer is the last box, `####`, `Answer:`, `A:` or `<answer>` outside any thinking block. A response
    without one is wrong, as is a hedge between several, and one that takes more than 5 seconds to compare.
    """
    return bool(compare(final_answer(response), gold_answer(str(answer))))


def compare(given: str | None, gold: str, seconds: float = TIME_LIMIT) -> bool | None:
    """None if time ran out."""
    gold = undressed(gold)
    if not given or not gold or len(gold) > MAX_ANSWER_CHARACTERS:
        return False
    if given == gold:
        return True
    if (value := plain_number(gold)) is not None:
        if (stated := _stated_number(given)) is not None:
            return stated == value
        # math-verify would drop "or 5" or "million" as a unit, and take the last of several numbers in prose.
        if _NOT_JUST_WORDS.search(re.sub(r"\\(?!text)[a-z]+", " ", given)) or _is_list(given):
            return False
        gold = format(value, "f")
    return shared_pool().ask(gold, given, seconds)


def is_readable(gold: str) -> bool:
    gold = undressed(gold)
    if plain_number(gold) is not None:
        return True
    return 0 < len(gold) <= MAX_ANSWER_CHARACTERS and bool(shared_pool().ask(gold, None, TIME_LIMIT))


def plain_number(text: str) -> Decimal | None:
    text = _bare(text).removeprefix("+")
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else None


def _bare(text: str) -> str:
    return _CURRENCY.sub("", _THOUSANDS.sub(",", text)).replace("\u2212", "-").strip()


def _stated_number(text: str) -> Decimal | None:
    """The one number of "18", "$18" or "She makes 18 dollars a day", where the words around it leave it as it is."""
    text = re.sub(r"\\(?:text|textbf|mathbf|mathrm)\s*\{([^{}]*)\}", r" \1 ", _bare(text)).replace("\\ ", " ")
    numbers = list(NUMBER.finditer(text))
    if len(numbers) != 1:
        return None
    before, after = text[: numbers[0].start()], text[numbers[0].end() :]
    is_apart = not (before[-1:].isalpha() or after[:1].isalpha() or after[:1] == "!" or after.strip() == "a")
    if is_apart and _WORDS.fullmatch(words := f"{before} {after}") and not _NOT_JUST_WORDS.search(words):
        return Decimal(numbers[0][0].replace(",", ""))
    return None


def _is_list(text: str) -> bool:
    """Numbers with only spaces or words between them, which math-verify would add or multiply."""
    text = _bare(text)
    numbers = list(NUMBER.finditer(text))
    return (
        any(
            _WORDS.fullmatch(text[a.end() : b.start()]) and "(" not in text[a.end() : b.start()]
            for a, b in pairwise(numbers)
        )
        and "=" not in text
    )
