"""A gold as text, and what the golds of a whole file show about how its numbers are written."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from rlkit.data.readers.rows import RowError

_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)")
_GROUP_SPACES = " \u00a0\u202f"
_NUMBER = r"[-+\u2212$€£]{0,2}(?:[1-9]\d{0,2}(?:GROUP\d{3})+|\d+)(?:MARK\d+)?(?:[eE][-+]?\d+)?(?:\s?[^\d\s.,]{1,12})?"
_WITH_POINT = re.compile(_NUMBER.replace("GROUP", f"[,{_GROUP_SPACES}]").replace("MARK", r"\."))
_WITH_COMMA = re.compile(_NUMBER.replace("GROUP", f"[.{_GROUP_SPACES}]").replace("MARK", ","))
_GROUPING = re.compile(rf"(?<=\d)[.{_GROUP_SPACES}](?=\d{{3}})")


class UnreadableAnswer(RowError):
    """The row has no usable gold, so `task.unreadable_answers=skip` leaves it out."""


class PartialDate(str):
    """A date that its spreadsheet shows without a year or a day. Excel turns a typed `1/2` or `3-4` into one."""


class LongFloat(float):
    """A JSON number with more digits than a float holds."""

    digits: str


def plain_digits(number: str) -> str:
    """72.0 is how pandas saves 72, and 1e-07 would read as maths in e."""
    text = format(Decimal(number), "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def as_text(value: Any, *, arrow: bool = False) -> str:
    """A gold or an option. From `arrow`, a float32 column's 0.1 arrives as 0.10000000149."""
    if isinstance(value, PartialDate):
        raise UnreadableAnswer(f"is the date {value}. Excel turns 1/2 into a date; format the column as text.")
    if isinstance(value, str):
        if _SPREADSHEET_ERROR.fullmatch(text := value.strip()):
            raise UnreadableAnswer(f"holds the spreadsheet error {text}.")
        return text
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise UnreadableAnswer(f"holds {value}.")
    if isinstance(value, LongFloat):
        return plain_digits(value.digits)
    if isinstance(value, float):
        rounded = arrow and len(repr(value)) > 15 and Decimal(value) != Decimal(repr(value)) and abs(value) < 2**24
        widened = rounded and float(np.float32(value)) == value
        return plain_digits(str(np.float32(value)) if widened else repr(value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)


@dataclass
class DecimalMark:
    """Whether a file's golds have a decimal comma. Each field is the first gold of its kind, with its row's number."""

    semicolons: bool
    comma: tuple[int, str] | None = None  # such as 1.234,5, or 0,5 between semicolons; elsewhere that may be a list
    point: tuple[int, str] | None = None  # such as 0.5
    either: tuple[int, str] | None = None  # such as 1,200

    def observe(self, number: int, answer: str) -> None:
        if "," not in answer and "." not in answer:
            return
        with_comma, with_point = _WITH_COMMA.fullmatch(answer), _WITH_POINT.fullmatch(answer)
        if with_comma and with_point:
            self.either = self.either or (number, answer)
        elif with_point:
            self.point = self.point or (number, answer)
        elif with_comma and (self.semicolons or _GROUPING.search(answer)):
            self.comma = self.comma or (number, answer)

    def ambiguity(self) -> tuple[int, str] | None:
        """A gold that the file does not show how to read."""
        if self.comma and self.point:
            return max(self.comma, self.point)
        return self.either if self.semicolons and not (self.comma or self.point) else None


def with_decimal_point(answer: str) -> str:
    """A number that has a decimal comma, as maths is written. Any other gold stays as it is."""
    return _GROUPING.sub("", answer).replace(",", ".") if _WITH_COMMA.fullmatch(answer) else answer
