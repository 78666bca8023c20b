"""Numbers and maths among words: which words leave an answer as it is, and which change or hedge it."""

import re
from decimal import Decimal
from itertools import pairwise

# A minus is a sign only where it does not follow a number or word, as it does in "9-4".
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:[eE][-+]?\d{1,2}(?!\d))?",
    re.ASCII,
)
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_CURRENCY = re.compile(r"\\?[$€£¥₹]")
_TEXT = re.compile(r"\\(?:text|textbf|mbox|mathbf|mathrm)\s*\{([^{}]*)\}")
_UNIT = re.compile(
    r" {0,3}(?:\\?%|°[CF]?|\^\{?\\circ\}?"
    r"|(?:[kcm]?m|ft|in|mi|[km]?g|lbs?|oz|m?[lL]|s|hr?|mph|[ap]m)(?:/(?:s|hr?))?(?![a-z]))"
    r"(?: ?\^\{?[23]\}?|[²³])?"
)
_WORDS = re.compile(r"(?:[\s.,:;!'\u2019()*_`]|(?:[^\W\d_]+-)?[^\W\d_]{2,}+|\b[aAI]\b|(?<=['\u2019])[st]\b)*+")
_QUALIFIERS = re.compile(
    r"\b(?:or|not|no|nor|never|cannot|\w{1,9}n['\u2019]t|unable|unknown|unsure|wrong|incorrect|maybe|perhaps|possibly"
    r"|either|between|than|least|most|except|(?:over|under|above|below|part|step|problem|question)(?= +\d)"
    r"|negative|minus|plus|half|twice|root|sqrt|squared|cubed|factorial|pi|log|ln|sin|cos|tan"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|halves"
    r"|(?:hundred|thousand|[a-z]{1,6}illion|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?)\b",
    re.IGNORECASE,
)
_SPAN = re.compile(r"\$([^$]+)\$|\\\((.+?)\\\)|(?<![\w/])(-?\d+/\d+)(?![\w/])")


def plain_number(text: str) -> Decimal | None:
    text = _bare(text).removeprefix("+")
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else None


def stated_number(text: str) -> Decimal | None:
    """The one number of "18", "$18", "18 km/h" or "She makes 18 dollars a day"."""
    text = _TEXT.sub(r" \1 ", _bare(text)).replace("\\ ", " ")
    if not (number := NUMBER.search(text)):
        return None
    before, after = text[: number.start()], text[number.end() :]
    unit = _UNIT.match(after)
    after = " " + after[unit.end() :] if unit else after
    touches = before[-1:].isalpha() or after[:1].isalpha() or after[:1] == "!"
    if touches or (not unit and is_a_product(text)) or not _WORDS.fullmatch(f"{before} {after}"):
        return None
    return None if has_qualifiers(text) else Decimal(number[0].replace(",", ""))


def as_words(text: str) -> str | None:
    """An answer such as "east" or "Mary Ann", in lower case. Two letters such as "ab" are left to be maths."""
    words = " ".join(_TEXT.sub(r" \1 ", text).casefold().split())
    return words if re.fullmatch(r"[a-z ]{3,60}|no|on", words) and re.search("[aeiou]", words) else None


def has_qualifiers(text: str, beyond: str = "") -> bool:
    """Whether it has words such as "or", "not" or "million" that `beyond` lacks. math-verify drops them as units."""
    own, allowed = ({w.lower() for w in _QUALIFIERS.findall(re.sub(r"\\[a-z]+", " ", x))} for x in (text, beyond))
    return bool(own - allowed - ({"or"} if re.search(r",|\\pm", beyond) else set()))


def is_several(text: str) -> bool:
    """Numbers with only spaces or words between them, which math-verify would add or multiply."""
    text = _TEXT.sub(r" \1 ", _bare(text))
    if re.search(r"[=\\]|^-?\d+ \d+/\d+$", text):  # an equation, LaTeX with its arguments, or a mixed number
        return False
    gaps = [text[a.end() : b.start()] for a, b in pairwise(NUMBER.finditer(text))]
    return any("|" in gap or (_WORDS.fullmatch(gap) and not re.search(r"[(*]", gap)) for gap in gaps)


def is_a_product(text: str) -> bool:
    """Such as "4ab", whose letters math-verify would drop as a unit."""
    return bool(re.fullmatch(r"-?[\d.]+ ?[a-zA-Z]{1,2}", text.strip()))


def maths_in(text: str) -> str:
    """The one formula of "The chance is $1/2$" or "3/4 of the pie", or else the text."""
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+/\d+)", text):
        return f"{mixed[1]}({mixed[2]} + {mixed[3]})"
    spans = list(_SPAN.finditer(text))
    if len(spans) != 1:
        return text
    around = f"{text[: spans[0].start()]} {text[spans[0].end() :]}"
    return next(filter(None, spans[0].groups())) if _WORDS.fullmatch(around) and "(" not in around else text


def _bare(text: str) -> str:
    return _CURRENCY.sub("", _THOUSANDS.sub(",", text)).replace("\u2212", "-").strip()
