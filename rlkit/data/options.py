"""Multiple choice in data: the forms that options come in, and how a file's answers point at them."""

import re
from dataclasses import dataclass, field
from itertools import combinations
from string import ascii_uppercase
from typing import Any

from rlkit.data.answers import UnreadableAnswer, as_text
from rlkit.data.readers.rows import RowError, embedded

Options = tuple[str, ...]
# The values of `task.choice_answers`, each with its name in a message.
READINGS = {"text": "text", "letter": "letter", "index0": "index from 0", "index1": "index from 1"}
_LETTER = re.compile(r"(?:[Oo]ption )?\(?([A-Za-z]) ?(?:[).:]+\s*(.*))?", re.DOTALL)  # its text may follow
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_SEPARATORS = (r"\n", r"\|", ";", ", ", r"(?<!\d),|,(?!\d{3})")


def read_options(value: Any, *, arrow: bool = False) -> Options:
    """From a list, a mapping or one string. Letters that they carry are taken off, since the prompt adds its own."""
    if isinstance(value, str) and re.fullmatch(rf"\[\s*(?:(?:{_QUOTED.pattern})\s*)+\]", value.strip()):
        value = [embedded(f"[{item}]")[0] for item in _QUOTED.findall(value)]  # as NumPy prints an array
    value = embedded(value)
    if isinstance(value, str):
        value = _split(value.strip())
    if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        value = value["text"] if "text" in value else [item for _, item in sorted(value.items()) if item is not None]
    if not isinstance(value, list) or not 2 <= len(value) <= 26:
        raise RowError(f'must be a list of 2 to 26 options, such as ["red", "blue"], not {value!r:.60}.')
    items = [item["text"] if isinstance(item, dict) and "text" in item else item for item in value]
    options = tuple(as_text(item, arrow=arrow) for item in items)
    lettered = [_LETTER.fullmatch(option) for option in options]
    if all(found and found[2] and found[1].upper() == ascii_uppercase[i] for i, found in enumerate(lettered)):
        return tuple(found[2] for found in lettered if found)
    return options


def _split(text: str) -> list[str]:
    """At the letters, if each follows the one before in the same style. Otherwise at the first separator there is."""
    if first := re.match(r"(\(?)([Aa])( ?[).:])", text):
        options, rest = [], text[first.end() :]
        for letter in (ascii_uppercase if first[2] == "A" else ascii_uppercase.lower())[1:]:
            label = re.escape(first[1] + letter + first[3])
            if not (found := re.search(rf"\n\s*{label}", rest) or re.search(rf"(?<=[\s,;|]){label}", rest)):
                break
            options.append(rest[: found.start()].rstrip().rstrip(",;|"))
            rest = rest[found.end() :]
        if options:
            return [*options, rest]
    parts = (re.split(separator, text) for separator in _SEPARATORS)
    return [part for part in next((own for own in parts if len(own) > 1), [text]) if part.strip()]


def _named_options(answer: str, options: Options) -> dict[str, str]:
    """The option that an answer names, by each of the `READINGS` that fits it."""
    named = {"text": answer} if answer in options else {}
    lettered = _LETTER.fullmatch(answer)
    for index, option in enumerate(options):
        if lettered and lettered[1].upper() == ascii_uppercase[index] and lettered[2] in (None, "", option):
            named["letter"] = option
        elif answer.removesuffix(".0") == str(index):
            named["index0"] = option
        elif answer.removesuffix(".0") == str(index + 1):
            named["index1"] = option
    return named


@dataclass
class ChoiceReading:
    """How a file's answers point at their options: in the way that the user gives, or in the one that fits them all."""

    given: str | None
    fitting: list[str] = field(default_factory=lambda: list(READINGS))
    disagreeing: set[tuple[str, str]] = field(default_factory=set)  # pairs of readings that differ on some row
    used: bool = False

    def observe(self, answer: str, options: Options) -> None:
        picked = _named_options(answer, options)
        tried = [self.given] if self.given else self.fitting
        if not picked.keys() & tried:
            ways = " or by ".join(READINGS[name] for name in tried)
            # An answer that fits in another way casts doubt on the rows before it, so it is never just skipped.
            kind = RowError if picked and not self.given else UnreadableAnswer
            raise kind(f"the answer {answer!r:.60} is none of the options by {ways}.")
        self.used, self.fitting = True, [name for name in self.fitting if name in picked]
        self.disagreeing.update((a, b) for a, b in combinations(self.fitting, 2) if picked[a] != picked[b])

    def ambiguity(self) -> str | None:
        if self.given or not self.disagreeing.intersection(combinations(self.fitting, 2)):
            return None
        ways = " or ".join(f"its {READINGS[name]}" for name in self.fitting)
        return f"each answer could name an option by {ways}. Set task.choice_answers to {' or '.join(self.fitting)}."

    @property
    def chosen(self) -> str:
        return self.given or self.fitting[0]

    def option(self, answer: str, options: Options) -> str:
        return _named_options(answer, options)[self.chosen]
