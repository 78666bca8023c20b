"""The ways to write one number that leave nothing to work out."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Literal

ROUNDED_DIGITS = 6  # a decimal this long may stand for a value whose digits never end

# A number in running text. A minus is a sign only where it does not follow a number or word, as it does in "9-4".
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:[eE][-+]?\d{1,2}(?!\d))?",
    re.ASCII,
)
THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
DECIMAL_COMMA = re.compile(r"(?<![\d.,])(\d+|[1-9]\d{0,2}(?:\.\d{3})+),(\d+)(?![.,]?\d)")

_DECIMAL = re.compile(r"\d+(?:\.(\d*))?|\.(\d+)")
_SCIENTIFIC = re.compile(r"(?:(\d*\.?\d+) ?\* ?)?10\^\{ ?([-+]?\d{1,4}) ?\}|(\d*\.?\d+)[eE]([-+]?\d{1,4})")
_FRACTION = re.compile(r"(?:(\d+) ?)??(?:\\frac\{ ?(-?\d+) ?\}\{ ?(-?\d+) ?\}|(?<!\d)(\d+) ?(/) ?(-?\d+))")
_REPEATING = re.compile(r"(\d*)\.(\d*) ?(?:\\(?:overline|bar|dot)\{(\d+)\}|\((\d+)\))")


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    form: Literal["decimal", "scientific", "fraction", "division", "repeating"]  # a division is 8/2, which is whole
    rounding: Fraction = Fraction(0)  # half of a long decimal's last place


def numeral(text: str) -> Numeral | None:
    """The number that a respelled text is, or None if it is anything else, such as a sum."""
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+]? ?(?:\((.*)\)$)?", r"\1", text)
    if found := _DECIMAL.fullmatch(text):
        places = found[1] or found[2] or ""
        is_long = len(places) >= ROUNDED_DIGITS and len(text.replace(".", "").lstrip("0")) >= ROUNDED_DIGITS
        return Numeral(sign * Fraction(text), "decimal", Fraction(1, 2 * 10 ** len(places)) if is_long else Fraction(0))
    if found := _SCIENTIFIC.fullmatch(text):
        mantissa, exponent = found[1] or found[3] or "1", found[2] or found[4]
        return Numeral(sign * Fraction(mantissa) * Fraction(10) ** int(exponent), "scientific")
    if found := _REPEATING.fullmatch(text):
        period = found[3] or found[4]
        repeated = Fraction(int(period), 10 ** len(found[2]) * (10 ** len(period) - 1))
        return Numeral(sign * (Fraction(f"0{found[1]}.{found[2]}") + repeated), "repeating")
    if (found := _FRACTION.fullmatch(text)) and (denominator := int(found[3] or found[6])):
        share = Fraction(int(found[2] or found[4]), denominator)
        if found[1] and not 0 < share < 1:
            return None  # no mixed number
        form: Literal["division", "fraction"] = "division" if found[5] and share.denominator == 1 else "fraction"
        return Numeral(sign * (int(found[1] or 0) + share), form)
    return None


def plain_number(text: str) -> Decimal | None:
    """The value of "18", "-0.5" or "$1,200"."""
    text = re.sub(r"\\?[$€£¥₹]", "", THOUSANDS_SEPARATOR.sub(",", text))
    text = text.replace("\u2212", "-").strip().removeprefix("+")
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else None
