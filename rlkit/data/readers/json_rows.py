"""JSON rows, streamed: one object on each line, objects that span lines, or an array of them."""

import json
import re
from decimal import Decimal
from typing import IO

from rlkit.core.errors import ConfigError
from rlkit.data.answers import LongFloat
from rlkit.data.readers.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, Numbered, Row, is_too_deep, too_large

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined together have a byte-order mark inside


class _Scanner:
    """Always holds a whole row ahead of its position, unless that row is over the limit."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1
        self.ended = False

    @property
    def place(self) -> str:
        return f"{self.name}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if not self.ended and len(self.text) - self.at <= MAX_ROW_CHARACTERS:
                more = self.file.read(2 * MAX_ROW_CHARACTERS)
                self.text, self.at, self.ended = self.text[self.at :] + more, 0, not more
            space = _SPACE.match(self.text, self.at)
            if not space or space.end() == self.at:
                return self.text[self.at : self.at + 1]
            self._advance(space.end())

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self.at + 1)
        return found

    def row(self) -> tuple[int, Row]:
        if self.peek() != "{":
            example = '{"prompt": "1+1?", "answer": "2"}'
            found = self.text[self.at : self.at + 30].partition("\n")[0]
            raise ConfigError(f"{self.place}: a row must be a JSON object such as {example}, not {found!r}.")
        line = self.line
        try:
            row, end = _DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            ran_off = error.msg.startswith("Unterminated") or error.pos - self.at > MAX_ROW_CHARACTERS
            if ran_off and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                raise too_large(self.place) from None
            near = self.text[max(self.at, error.pos - 30) : error.pos + 10]
            raise ConfigError(f"{self.place}: the row is not valid JSON: {error.msg} near {near!r}.") from None
        except RecursionError:
            raise self._too_deep() from None
        except ValueError as error:
            raise ConfigError(f"{self.place}: the row cannot be read: {error}") from None
        if end - self.at > MAX_ROW_CHARACTERS:
            raise too_large(self.place)
        brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
        if brackets > MAX_DEPTH and is_too_deep(row):
            raise self._too_deep()
        self._advance(end)
        return line, row

    def _too_deep(self) -> ConfigError:
        return ConfigError(f"{self.place}: the row is nested more deeply than the limit of {MAX_DEPTH} levels.")

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to


def json_rows(file: IO[str], name: str) -> Numbered:
    scanner, in_array = _Scanner(file, name), False
    while scanner.peek():
        if scanner.skip("]" if in_array else "["):
            in_array = not in_array
        else:
            yield scanner.row()
            scanner.skip(",")
    if in_array:
        raise ConfigError(f"{scanner.place}: the file ends inside its array, so it has been cut short.")


def _float(digits: str) -> float:
    """One that has more digits than any float is printed with, or is a whole number past 2**53, keeps them."""
    value = float(digits)
    if len(digits) < 17 or Decimal(digits) == Decimal(repr(value)):
        return value
    if len(Decimal(digits).as_tuple().digits) <= 17 and abs(value) < 2**53:
        return value
    kept = LongFloat(value)
    kept.digits = digits
    return kept


_DECODER = json.JSONDecoder(parse_float=_float)
