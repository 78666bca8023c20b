"""Classification: which of the data's labels a reply names."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from rlkit.config import registry
from rlkit.core.trace import Task, Trace
from rlkit.data.extraction import final_answer, outside_thinking
from rlkit.rewards.builtin import ask_for_a_marker, choice, marked_answer, untruncated

MAX_LISTED = 100  # labels in the instruction
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts without spaces, in which each character counts
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:(?<![\w.])-)?\d+(?:\.\d+)?(?![^\W_{_UNSPACED}])|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+[+#]*"
    r"|[\u2600-\u27bf\U0001f000-\U0001faff]"
)
_DENIAL = re.compile(r"(?:^| )(?:not|no|non|never|neither|nor|t|[不非])(?: (?:a|an|the|是))?$")  # t is of isn't
Words = tuple[str, ...]


def _words(text: str) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text)))


def _key(words: Words) -> Words:
    """`Card_Arrival` and `card arrival` are one label."""
    return tuple(word.casefold() for word in words)


class Label:
    """1 if the reply names the gold, and no other, of the labels that the data has.

    It reads the marked final answer, or else the whole reply. `labels` gives them in place of the data's.
    """

    def __init__(self, *, labels: list[str] | None = None) -> None:
        self.given = labels is not None
        self.labels = {_key(_words(label)): label for label in labels or ()}
        self.longest = max(map(len, self.labels), default=0)

    def read_golds(self, golds: Iterable[str]) -> None:
        for gold in () if self.given else golds:
            self.labels.setdefault(key := _key(_words(gold)), gold)
            self.longest = max(self.longest, len(key))

    def gold_problem(self, task: Task) -> str | None:
        if task.options:
            return None
        if not (key := _key(_words(task.answer))):
            return "has no word or number"
        return "is not among task.rewards.label.labels" if self.given and key not in self.labels else None

    def instruction(self, task: Task) -> str:
        if task.options or not 2 <= len(self.labels) <= MAX_LISTED:
            return ask_for_a_marker(task)
        return f'End your reply with "Answer: " and one of these labels: {", ".join(sorted(self.labels.values()))}.'

    def answer(self, trace: Trace) -> str | None:
        """The one label that the reply names, as lower-case words."""
        if trace.task.options:
            return marked_answer(trace)
        text, gold = untruncated(trace), _key(_words(trace.task.answer))
        words = _words(final_answer(text) or outside_thinking(text))
        folded, named, at = _key(words), set(), 0
        while at < len(words):
            # The longest label wins, so that `not spam` does not also name `spam`.
            spans = (folded[at : at + size] for size in range(max(self.longest, len(gold)), 0, -1))
            label = next((span for span in spans if span == gold or span in self.labels), ())
            is_article = len(words) > 1 and words[at] == "a" and label == ("a",)
            if label and not is_article:
                if _DENIAL.search(" ".join(folded[max(at - 2, 0) : at])) and folded[at - 1 : at] != label:
                    return None
                named.add(label)
            at += len(label) or 1
        return " ".join(named.pop()) if len(named) == 1 else None

    def __call__(self, trace: Trace) -> float | None:
        if trace.task.options:
            return choice(trace)
        return float(self.answer(trace) == " ".join(_key(_words(trace.task.answer))))


_METHODS: dict[str, Any] = {"gold": Label.gold_problem, "instruction": Label.instruction, "answer": Label.answer}
registry.reward("label", golds=Label.read_golds, replaceable=True, **_METHODS)(Label)
