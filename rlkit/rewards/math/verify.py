"""Whether a final answer equals the gold. The rule is in docs/verifier.md, and its parts are in `math/`."""

import re

from rlkit.data.extraction import MAX_ANSWER_CHARACTERS, after_the_box, final_answer, gold_answer, unformatted
from rlkit.rewards.math import brackets, reading, shapes
from rlkit.rewards.math.equality import Comparison
from rlkit.rewards.math.numerals import DECIMAL_COMMA
from rlkit.rewards.math.pool import shared_pool
from rlkit.rewards.math.question import A_LIST, Question
from rlkit.rewards.math.spelling import WORD, key, respelled

TIME_LIMIT = 5.0  # seconds, for one comparison of formulas
MAX_DEPTH = 30  # of brackets
MAX_TEXT_CHARACTERS = 60  # a longer gold in words is prose, which no reply would match


def verify_math(response: str, answer: str, question: str = "") -> bool:
    """Whether the response's final answer equals `answer` mathematically. It may be called from any thread.

    The final answer is the last box, `####`, `Answer:`, `A:` or `<answer>` outside any thinking block. A response
    without one is wrong, as is a hedge between several, and one that takes more than 5 seconds to compare. With the
    `question`, its words may stand beside the answer, and its own formula is no answer.
    """
    return bool(is_correct(response, gold_answer(str(answer)), question))


def is_correct(response: str, gold: str, question: str = "", seconds: float = TIME_LIMIT) -> bool | None:
    """None if time ran out."""
    given, gold = final_answer(response) or "", unformatted(gold)
    if not (_is_within_limits(given) and _is_within_limits(gold)):
        return False
    given = respelled(given)
    if not given.endswith("»"):
        given += reading.opening_unit(respelled("1 " + after_the_box(response).replace("$", "")).removeprefix("1"))
    try:
        return Comparison(Question(question), seconds).answers(given, respelled(gold))
    except TimeoutError:
        return None


def gold_problem(gold: str, question: str = "") -> str | None:
    """Why no reply could be judged by this gold, if none could."""
    gold = unformatted(gold)
    if not _is_within_limits(gold):
        return "cannot be read as maths"
    text = respelled(gold)
    if _has_ambiguous_comma(text, Question(question)):
        return "has a comma that may be a decimal point or a separator; write 0.5 for a number, or 0, 5 for a list"
    is_prose = len(key(text)) > MAX_TEXT_CHARACTERS and len(WORD.findall(text)) > 10
    if is_prose or not all(map(_is_readable, reading.listed(text))):
        return "cannot be read as maths"
    return None


def _is_within_limits(text: str) -> bool:
    return 0 < len(text) <= MAX_ANSWER_CHARACTERS and brackets.deepest(text) <= MAX_DEPTH


def _has_ambiguous_comma(text: str, question: Question) -> bool:
    """Thousands separators are gone by now. What is left is a list only if the question asks for one."""
    outside = "".join(re.split(r"[(\[{].*[)\]}]", text))
    if re.search(r"\d,0\d|\d\.\d{3},\d+(?![.,]?\d)", outside):
        return True
    return outside.count(",") == 1 and bool(DECIMAL_COMMA.search(outside)) and not question.asks_for(A_LIST)


def _is_readable(text: str) -> bool:
    item = reading.item(text)
    if not item.value:
        return bool(item.before)
    if group := shapes.as_group(item.value):
        return all(map(_is_readable, group.items))
    if item.number or shapes.as_text(item.value) is not None:
        return True
    return bool(shared_pool().ask(item.value, None, TIME_LIMIT))
