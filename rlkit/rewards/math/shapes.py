"""What kind of thing a respelled value is: text, several values in brackets, or a formula."""

import re
from dataclasses import dataclass

from rlkit.rewards.math import brackets, units
from rlkit.rewards.math.reading import listed
from rlkit.rewards.math.spelling import WORD, key

_DIGITS = r"\d+(?:\.\d+)?"
_NOT_ARITHMETIC = re.compile(
    rf"{_DIGITS} ?(?:-|«to») ?{_DIGITS}"  # a range or a score
    rf"|{_DIGITS}(?: ?: ?{_DIGITS})+(?: ?- ?[\d:]+)?"  # a time or a ratio
    r"|\d+(?:-\d+){2,}|\d+(?:/\d+){2,}|\d+(?:\.\d+){2,}"  # a date, a telephone number or a version
)
_CODE = re.compile(r"(?!\d+$)[A-Z\d]*[A-Z]\d[A-Z\d]*|\d*[A-Z]{2,}|[a-z]+\d+")  # B12, H2O, 2AF, e4
_SHORT_PRODUCT = re.compile(r"[A-Za-z]|(?![ivx]{2})[a-z]{2}|[xyz]{3}")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}")


@dataclass(frozen=True)
class Group:
    """Several values. `kind` is a pair of brackets, "set", "union" or "matrix"; only sets and unions have no order."""

    kind: str
    items: list[str]


def as_text(value: str) -> str | None:
    """The form in which to compare a date, time, range, ratio, code or run of letters. None for anything else."""
    if _NOT_ARITHMETIC.fullmatch(value):
        return re.sub(r"(?<![\d.])0+(?=\d)", "", key(value.replace("«to»", "-")))
    bare = key(value)
    is_letters = bare.isalpha() and not _SHORT_PRODUCT.fullmatch(bare)
    if is_letters or _CODE.fullmatch(bare) or "«" in value:
        return "".join(tokens(value)) if is_letters else " ".join(tokens(value))
    return None


def tokens(text: str) -> list[str]:
    """For comparing as text: without case, spacing, commas and full stops, and with one spelling for each unit."""
    found = re.findall(r"«[^«»]*»|\d+(?:\.\d+)?|(?<![\w»])\.\d+|\\[A-Za-z]+|[^\s.,;\"]", text.replace("»!", "»"))
    words = [token.strip("«»") for token in found if token != "«and»"]
    return [(len(word) > 1 and units.unit(word)) or word.casefold() for word in words]


def as_group(value: str) -> Group | None:
    if len(parts := brackets.split(value, r"\\cup(?![a-z])")[::2]) > 1:
        return Group("union", [part.strip() for part in parts])
    if not (group := brackets.enclosed(value)):
        return None
    opening, content, closing = group
    if _MATRIX.fullmatch(opening):
        rows = [row.strip() for row in brackets.split(content, r"\\\\")[::2] if row.strip()]
        if "&" in content:
            return Group("matrix", [f"({row.replace('&', ',')})" for row in rows])
        return Group("()", rows)  # a column is a vector
    if opening in (r"\{", "{"):
        return None if re.search(r"[|:]|\\mid", content) else Group("set", listed(content))
    items = [each.strip() for each in brackets.split(content, "[,;]")[::2]]
    return Group(opening + closing, items) if len(items) > 1 else None


def is_inequality(value: str) -> bool:
    return bool(re.search(r"[<>]|\\(?:le|ge|ne)(?![a-z])", WORD.sub("", value)))


def leaves_arithmetic(formula: str) -> bool:
    """Whether two plain numbers in it are still to be multiplied, divided, added or subtracted."""
    number = rf"(?:{_DIGITS}|\\frac\{{\d+\}}\{{\d+\}})"
    product = rf"(?<![\d./]){number}(?:\*|\\div)(?!10\^){number}(?![\d.^/!])"
    total = rf"(?:^|[-+({{]){number}[-+]{number}(?:$|[-+)}}])"
    return bool(re.search(f"{product}|{total}", key(formula)))
