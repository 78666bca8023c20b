"""A respelled answer as a list of items, and an item as a value with a unit and words beside it."""

import re
from dataclasses import dataclass, replace

from rlkit.rewards.math import brackets, units, vocabulary
from rlkit.rewards.math.numerals import Numeral, numeral
from rlkit.rewards.math.spelling import WORD, variables

Unit = frozenset[tuple[str, int]]  # each name with its power: km/h is {("kilometre", 1), ("hour", -1)}

_SEPARATOR = r"[,;]|«(?i:and|or|或者?|和)»"
_POWER = r"\^\{-?\d\}"
_LEAD = re.compile(r"""(?:«[^«»]*»|[ ,:;"]|\.(?!\d)|(?<=»)[!']|\((?:«[^«»]*»| )+\))*""")
_TAIL_TOKEN = re.compile(rf"«[^«»]*»|{_POWER}|/")
# Written backwards, so that one match at the start of the reversed text finds the longest tail in linear time.
_TAIL_REVERSED = re.compile(
    r"""(?:
        (?:\}\d-?\{\^\ ?|[!'])? »[^«»]*« (?:\ ?[/*](?=\ ?(?:\}\d-?\{\^)?»)|\ ?/)?  # a word: /«s»^{2}
        | [ .,:;"]
        | \) (?:»[^«»]*«|[ /.]|\}\d\{\^)+ \(  # words in brackets
    )*""",
    re.VERBOSE,
)
_UNIT_LETTERS = "|".join(sorted(units.LIKE_VARIABLES, key=len, reverse=True))
_UNIT_PART = rf"(?:{_UNIT_LETTERS}|«[^«»]*»)(?:{_POWER})?"
_BARE_UNIT = re.compile(rf"(?<![A-Za-z\\«]){_UNIT_PART}(?: ?[/*] ?{_UNIT_PART}|(?<=»){_UNIT_PART}| {_UNIT_PART})*\.?$")
_BASE = re.compile(r"(?<![\w{^\\])(\d[\dA-F]*)_\{(\d+)\}")


@dataclass(frozen=True)
class Item:
    value: str  # empty if there are only words
    sides: tuple[str, ...] = ()  # what stands to the left of each equals sign
    before: tuple[str, ...] = ()  # words as written; here and in `after`, without those of the unit
    after: tuple[str, ...] = ()
    unit: Unit = frozenset()
    scale: str = ""  # such as "million"
    as_formula: str = ""  # the value with its unit's letters, where those could be variables, as in 4m^2

    @property
    def number(self) -> Numeral | None:
        return numeral(self.value)


def listed(text: str) -> list[str]:
    r"""The items of a list. Words between two separators belong to a neighbour, and "\pm" makes two items."""
    items: list[str] = []
    pieces = brackets.split(text, _SEPARATOR)
    for separator, piece in zip(["", *pieces[1::2]], pieces[::2], strict=True):
        if items and not (has_maths(piece) and has_maths(items[-1])):
            items[-1] += separator + piece
        else:
            items.append(piece)
    return [signed.strip() for each in items for signed in _with_each_sign(each)]


def _with_each_sign(text: str) -> list[str]:
    is_two = text.count(r"\pm") == 1 and r"\{" not in text  # a set's members are listed in their turn
    return [text.replace(r"\pm", sign) for sign in "+-"] if is_two else [text]


def opening_unit(text: str) -> str:
    """The unit or scale that a text opens with, marked as words: "km/h" of "km/h on average"."""
    found = re.match(rf"(?: ?(?:«[^«»]*»|[mgsh](?![ ]?[\w«=+-])|{_POWER}|/))*", text)
    unit, is_complete = "", False
    for token in re.findall(rf"«[^«»]*»|{_POWER}|\S", found[0] if found else ""):
        word = token.strip("«»")
        is_unit = word != "in" and (units.unit(word) is not None or word in units.RATES)
        goes_on = word in units.PER or word in units.POWERS_AFTER or word.startswith("^")
        if is_unit or vocabulary.MAGNITUDE.fullmatch(word.casefold()):
            is_complete = True
        elif not (word in units.POWERS_BEFORE or (unit and goes_on)):
            break
        unit += token if word == "/" or word.startswith("^") else f"«{word}»"
    return unit.rstrip("/") if is_complete else ""


def has_maths(text: str) -> bool:
    return bool(re.search(r"[^\W_]", WORD.sub("", text)))


def item(text: str) -> Item:
    *sides, last = (side.strip() for side in brackets.split(text, r"=|\\in(?![a-z])")[::2])
    if len(sides) == 1 and re.fullmatch("[a-z]", last) and numeral(sides[0]):
        sides, last = [last], sides[0]  # 5 = x
    last = _BASE.sub(r"\1«base \2»", last)
    marked = _with_unit_letters_marked(last)
    read = replace(_quantity(marked), sides=tuple(sides))
    if marked == last or not read.value:
        return read
    is_plainly_a_unit = "«" in last[last.find(read.value) :] or (read.number and f"{read.value} " in last)
    return read if is_plainly_a_unit else replace(read, as_formula=_quantity(last).value)


def _with_unit_letters_marked(text: str) -> str:
    """Letters such as the m of "5 m/s" are a unit where they end an answer that has no other variables."""
    if not variables(text) or not (found := _BARE_UNIT.search(text)):
        return text
    value = text[: found.start()]
    if variables(value) or not re.search(r"(?:\d|\}|\\pi) ?$", value):
        return text
    return value + re.sub(r"«[^«»]*»|([A-Za-z]+)", lambda x: f"«{x[1]}»" if x[1] else x[0], found[0])


def _quantity(text: str) -> Item:
    rest = _LEAD.sub("", text, count=1)
    middle = _TAIL_REVERSED.sub("", rest[::-1], count=1)[::-1]
    lead, value, tail = text.removesuffix(rest), middle.strip(), rest.removeprefix(middle)
    while (group := brackets.enclosed(value)) and group[0] + group[2] in ("()", "{}") and "," not in group[1]:
        value = group[1].strip()
    value = re.sub(r"^\[(-?[\d.]+)\]$", r"\1", value)
    before = WORD.findall(lead)
    after = [part for token in _TAIL_TOKEN.findall(tail) for part in _parts(token.strip("«»"))]
    scale = after.pop(0).casefold() if after and after[0].casefold() in units.SCALES else ""
    if before and before[-1].casefold() in ("$", "€", "£", "¥", "₹", "usd", "eur", "gbp", "rs"):
        after.insert(0, before.pop())
    unit, others = _unit(after)
    return Item(value, before=tuple(before), after=others, unit=unit, scale=scale)


def _parts(word: str) -> list[str]:
    """Chinese writes a scale, a power and a unit as one word."""
    prefix = re.match("([万萬亿億]|平方|立方)(.+)", word)
    return list(prefix.groups()) if prefix else [word]


def _unit(tokens: list[str]) -> tuple[Unit, tuple[str, ...]]:
    """The unit among the tokens that follow a value, and the other words."""
    powers: dict[str, int] = {}
    others: list[str] = []
    padded = ["", *tokens, ""]
    for previous, token, following in zip(padded, tokens, padded[2:], strict=False):
        lower = token.casefold()
        is_preposition = lower == "in" and following.isalpha() and following.casefold() not in ("per", "long", "tall")
        if lower in units.RATES:
            powers |= dict(zip(units.RATES[lower], (1, -1), strict=True))
        elif token.startswith("base "):
            powers[token] = 1
        elif (name := units.unit(token)) and not is_preposition:
            power = units.POWERS_AFTER.get(following.casefold()) or units.POWERS_BEFORE.get(previous.casefold(), 1)
            if following.startswith("^"):
                power = int(following[2:-1]) or power
            divides = previous.casefold() in units.PER or (power > 1 and bool(others) and others[-1] in units.PER)
            powers[name] = -power if divides else power
        elif not (
            (lower in units.POWERS_BEFORE and units.unit(following))
            or ((lower in units.POWERS_AFTER or token.startswith("^")) and units.unit(previous))
        ):
            others.append(token)
    if powers.keys() & {"celsius", "fahrenheit"}:
        powers["degree"] = 1
    return frozenset(powers.items()), tuple("per" if word == "/" else word for word in others)
