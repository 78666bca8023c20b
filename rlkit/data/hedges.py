"""When a second answer stands beside the final one, so that the two are a list or a hedge."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_DRESSING = r"(?:[\s$*_`()]|\\[()\[\]]|\\q?quad|\\text\{|\}){0,20}"
_DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
_ANY_DOUBT = rf"(?:{_DOUBT}|(?:oder|ou|oppure|или|veya|atau|hoặc)\b|或者?|还是|または|또는)"
_FILLER = r"(?:,|;|/|and\b|it\b|is\b|could\b|might\b|be\b|else\b|also\b|\||[a-z] ?=)"
_INDEX = r"(?:_\{?\w{1,3}\}?|[₀-₉\d])?"
_NAME = rf"(?:\\?[a-z]{{1,7}}{_INDEX} ?= ?)"
_VALUE = r"(?:-?\d[\d./]{0,30}|\\[dt]?frac\{[^{}]{1,30}\}\{[^{}]{1,30}\})"
_ANY_VALUE = rf"(?:-?\d{{0,9}}\\(?:sqrt\{{[^{{}}]{{1,30}}\}}|pi\b)|-?{_VALUE}(?:\\?%)?)"
_CONNECTIVES = re.compile(rf"{_DRESSING}(?:(?:{_DOUBT}|{_FILLER}){_DRESSING}){{0,5}}", re.IGNORECASE)
_MOVES_ON = re.compile(
    r"[.!?](?:\s|$)|[。\n]|\\(?:implies|Rightarrow|therefore)|所以|因此"
    r"|\b(?:but|wait|no|actually|rather|instead|so|thus|hence|therefore|then|gives?|giving|which|finally)\b",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnicht|不是|\\neq?|≠)(?: be| equal to| equal)?(?:[ $*]|\\\(){0,6}$")


@dataclass(frozen=True)
class Rule:
    joins: Callable[[str, bool], bool]  # of the text between two marked answers, and whether both are boxes or tags
    value_after: re.Pattern[str]  # an unmarked value that follows a box
    value_before: re.Pattern[str]


def is_denied(before: str) -> bool:
    """Whether the text before a box says that it is not the answer."""
    return bool(_DENIAL.search(before[-30:]))


def leads_on(after: str) -> bool:
    """Whether the text after an answer stops where a second answer was to come, as "or" does."""
    doubt = rf"{_DRESSING},?{_DRESSING}{_ANY_DOUBT}[^\n.]*"
    next_in_a_list = rf"[ $]*,[ $]*|[ $,]*(?:and [ $]*)?(?:{_NAME}?\\b?o?x?e?|{_NAME})"
    return len(after) < 100 and bool(re.fullmatch(f"{doubt}|{next_in_a_list}", after, re.IGNORECASE))


def _only_connectives(between: str, enclosed: bool) -> bool:
    on_its_own_line = "\n" in between and not re.search(_DOUBT, between, re.IGNORECASE)
    return not on_its_own_line and len(between) <= 60 and bool(_CONNECTIVES.fullmatch(between))


def _nothing_moves_on(between: str, enclosed: bool) -> bool:
    """A later box replaces an earlier one only after a new sentence or a word such as "but", and never after "or"."""
    if not enclosed or len(between) > 200:
        return _only_connectives(between, enclosed)
    if re.search(rf"(?<![a-z]){_ANY_DOUBT}", between[:30], re.IGNORECASE) and len(between) <= 80:
        return not re.search(r"\bor rather\b", between)
    words = re.findall(r"(?<![\\\w])[^\W\d_]{2,}", between)
    return set(words) <= {"and"} or not _MOVES_ON.search(between)


def _value_after(doubt: str, filler: str, value: str) -> re.Pattern[str]:
    return re.compile(
        rf"{_DRESSING}(?:,?{_DRESSING}{doubt}(?:{_DRESSING}(?:{doubt}|{filler})){{0,4}}{_DRESSING}(?P<value>{value})"
        rf"|, ?(?P<listed>{value})(?=,|[ .]{{0,3}}(?:\n|$)))",
        re.IGNORECASE,
    )


# A worked solution is trusted not to hedge: it may name a root that it discards, and box a step on the way.
IN_A_SOLUTION = Rule(
    _only_connectives,
    _value_after(_DOUBT, _FILLER, _VALUE),
    re.compile(rf"(?<![\w^_{{])(?P<value>{_VALUE})\$?(?:,? or|(?P<comma>,))[ $*]{{1,4}}$"),
)
# In "2x = 10, or x = 5" the "or" means "that is". It offers a choice only between two values of one variable.
IN_A_REPLY = Rule(
    _nothing_moves_on,
    _value_after(_ANY_DOUBT, f"(?:{_NAME}|{_FILLER})", _ANY_VALUE),
    re.compile(
        rf"(?:(?<![\w+*/-])(?<![+*/-] )(?P<name>\\?[a-z]+){_INDEX} ?= ?)?"
        rf"(?<![\w^_{{])(?P<value>{_ANY_VALUE})(?:\$|\\\))?"
        rf"(?:,? ?{_ANY_DOUBT}(?: {_DOUBT})?(?:[ $*]|\\\(){{0,4}}(?:(?P=name){_INDEX} ?= ?)?|(?P<comma>,)[ $*]{{1,4}})$"
    ),
)
