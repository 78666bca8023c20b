"""Finding the code in a reply."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlkit.core.trace import Trace
from rlkit.data.extraction import outside_thinking, with_opening

_FENCE = re.compile(r"`{3,}|^ *~{3,}")
_ANSWER_TAG = re.compile(r"</?answer>")
_LABEL = re.compile(r"\s*([\w+-]*)(?:\s*$|\s+(?:\w+=\S.*|\{.*\})\s*$)")  # with any title after it


class _Block(NamedTuple):
    language: str
    code: str
    is_closed: bool


def code_blocks(trace: Trace, languages: tuple[str, ...]) -> list[str]:
    """The fenced blocks that name no language, and then those that name one of these. Without fences, the reply.

    Reasoning does not count, and neither does code that the length limit has cut off.
    """
    text = outside_thinking(with_opening(trace.prompt, trace.response)).replace("\r\n", "\n")
    parts, is_cut = _ANSWER_TAG.split(text), trace.stop == "length"
    blocks = list(_blocks("\n".join(parts), languages))
    if not blocks:
        bare = parts[-2] if len(parts) > 2 else parts[-1]
        return [bare] if bare.strip() and (len(parts) > 2 or not is_cut) else []
    if len(blocks) == 1 and not (blocks[0].language or blocks[0].is_closed) and "```" in text:
        blocks.append(_Block("", text.partition("```")[0], True))  # the prompt may have opened the block
    whole = [block for block in blocks if block.code.strip() and (block.is_closed or not is_cut)]
    return [block.code for named in (("",), languages) for block in whole if block.language in named]


def last_like(pattern: re.Pattern[str], blocks: list[str]) -> str:
    """An example of the code's use, or its output, often follows it."""
    return next((block for block in reversed(blocks) if pattern.search(block)), blocks[-1])


def _blocks(text: str, languages: tuple[str, ...]) -> Iterator[_Block]:
    lines = iter(text.split("\n"))
    for line in lines:
        if not (opening := _FENCE.search(line)):
            continue
        fence, rest = opening[0].strip(), line[opening.end() :]
        if label := _LABEL.fullmatch(rest):
            language, first = label[1].lower(), None
        else:  # the code begins on the fence's line
            word, _, after = rest.strip().partition(" ")
            language, first = (word.lower(), after) if word.lower() in languages else ("", rest)
        indent, code, in_a_string = " " * (len(line) - len(line.lstrip(" "))), [], False
        own = first if first is not None else next(lines, None)
        while own is not None and (in_a_string or not _closes(own, fence)):
            code.append(own.removeprefix(indent))  # as within a list
            in_a_string ^= own.count('"""') % 2 == 1
            own = next(lines, None)
        last = [] if own is None else [own.partition(fence)[0].removeprefix(indent)]
        yield _Block(language, "\n".join([*code, *last]), own is not None)


def _closes(line: str, fence: str) -> bool:
    """A fence between quotation marks is part of the code."""
    before, found, after = line.partition(fence)
    return bool(found) and not any(before.count(mark) % 2 and mark in after for mark in "'\"")
