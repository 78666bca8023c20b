"""Finding the code in a reply."""

import re
from typing import NamedTuple

from rlkit.core.trace import Trace
from rlkit.data.extraction import outside_thinking, with_opening

_OPENING = re.compile(r"(?P<indent> *)[^`]*(?P<fence>`{3,}) *(?P<language>[\w+-]*) *")
_ON_ONE_LINE = re.compile(r"```(?:(?:python|sql) )?([^`\n]+)```")
MAX_LINE = 300  # of one that opens a block


class _Block(NamedTuple):
    language: str
    lines: list[str]


def code_blocks(trace: Trace, languages: tuple[str, ...]) -> list[str]:
    """The fenced blocks that name one of the languages, or else no language. A reply without fences is one block.

    Reasoning does not count, and neither does code that the length limit has cut off.
    """
    text = outside_thinking(with_opening(trace.prompt, trace.response)).replace("\r\n", "\n")
    blocks: list[_Block] = []
    opening = None
    for line in text.split("\n"):
        if opening:
            is_last = line.rstrip().endswith(opening["fence"])
            own = line.rstrip().removesuffix(opening["fence"]) if is_last else line
            blocks[-1].lines.append(own.removeprefix(opening["indent"]))  # as within a list
            opening = None if is_last else opening
        elif len(line) <= MAX_LINE and (opening := _OPENING.fullmatch(line)):
            blocks.append(_Block(opening["language"].lower(), []))
    if not blocks:
        return _ON_ONE_LINE.findall(text) or ([text] if text.strip() and trace.stop != "length" else [])
    if opening and trace.stop == "length":
        blocks.pop()
    named = [block for block in blocks if block.language in languages]
    return ["\n".join(block.lines) for block in named or [block for block in blocks if not block.language]]
