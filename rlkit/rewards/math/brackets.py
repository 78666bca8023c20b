"""Matching brackets. Any kind closes any other, as in the interval (0, 1]."""

import re
from collections.abc import Iterator

_BRACKET = re.compile(r"(?P<opens>\\begin\{\w+\}|\\?\{|[(\[])|(?P<closes>\\end\{\w+\}|\\?\}|[)\]])")


def _depths(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket, and the depth after it."""
    depth = 0
    for bracket in _BRACKET.finditer(text):
        depth += 1 if bracket["opens"] else -1
        yield bracket, depth


def deepest(text: str) -> int:
    return max((depth for _, depth in _depths(text)), default=0)


def first_group(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, content and closing bracket of the group that the text starts with."""
    opening = _BRACKET.match(text)
    if not (opening and opening["opens"]):
        return None
    closing = next((bracket for bracket, depth in _depths(text) if depth == 0), None)
    return (opening[0], text[opening.end() : closing.start()], closing[0]) if closing else None


def enclosed(text: str) -> tuple[str, str, str] | None:
    """The same, if that group is the whole text."""
    group = first_group(text)
    return group if group and "".join(group) == text else None


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern where it stands outside all brackets. The separators are kept, at the odd indices."""
    pieces, start, depth = [], 0, 0
    for found in re.finditer(f"{_BRACKET.pattern}|{separator}", text):
        if found["opens"] or found["closes"]:
            depth += 1 if found["opens"] else -1
        elif depth <= 0:
            pieces += [text[start : found.start()], found[0]]
            start = found.end()
    return [*pieces, text[start:]]
