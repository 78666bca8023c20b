"""Recognising a prompt that already has the model's chat template around it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rlkit.core.errors import ConfigError

RENDERED_END = "rendered_end"  # a message's key: what followed its question in the text that was rendered beforehand
_QUESTION, _SYSTEM = "rlkit5question", "rlkit5system"


@dataclass(frozen=True)
class TemplateMarks:
    """What a chat template writes around a question."""

    bos: str  # empty if it writes none
    openings: tuple[str, ...]  # the first line after that, with and without a system message
    end_of_turn: str
    cue: str  # the end of the turn and the opening of the reply

    @classmethod
    def of(cls, render: Callable[..., list[str]], bos: str | None) -> "TemplateMarks | None":
        """`render` is `Renderer.render`. None if the template adds no text by which to recognise it."""
        question = [{"role": "user", "content": _QUESTION}]
        try:
            before, _, cue = "".join(render(question)).partition(_QUESTION)
            end_of_turn = "".join(render(question, reply_follows=False)).partition(_QUESTION)[2]
        except ConfigError:
            return None
        starts = [before]
        with suppress(ConfigError):  # some templates take no system message
            starts.append("".join(render([{"role": "system", "content": _SYSTEM}, *question])).partition(_SYSTEM)[0])
        bos = bos if bos and before.startswith(bos) else ""
        openings = tuple(filter(None, (start.removeprefix(bos).strip().partition("\n")[0] for start in starts)))
        return cls(bos, openings, end_of_turn, cue) if openings and cue.strip() else None

    def opens(self, text: str) -> bool:
        return text.removeprefix(self.bos).lstrip().startswith(self.openings)

    def split(self, text: str) -> tuple[str, str] | None:
        """A rendered prompt up to the end of its last question, and the rest. None for any other text."""
        if not self.opens(text):
            return None
        text = self.bos + text.removeprefix(self.bos)
        end = self.end_of_turn.strip()
        if end and text.rstrip().endswith(end) and self.cue.strip() != end:  # rendered without the reply's opening
            return text.rstrip().removesuffix(end), self.cue
        # How the reply's thinking begins depends on the template's arguments, so that part may differ.
        cue = self.cue.partition("<think>")[0].partition("<|channel>")[0].rstrip()
        head, found, rest = text.rpartition(cue) if cue else ("", "", "")
        return (head, found + rest) if found else None
