"""Finding the final answer in a response. Every pattern here runs in time linear in the text."""

import re
from dataclasses import dataclass

MAX_ANSWER_CHARACTERS = 1000

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b)|(?P<tag><answer>)|(?P<hashes>(?<!#)####(?!#))"
    r"|(?<![a-z])answer[*_`]{0,3} ?[:\uff1a]|(?P<short>(?<![^\n])[ *_`]{0,4}(?-i:A)[*_`]{0,3}:)",
    re.IGNORECASE,
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_WRAPPERS = (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ('"', '"'))
_DRESSING = r"(?:[\s$*_`()]|\\[()\[\]]|\\q?quad|\\text\{|\}){0,20}"
_DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
_FILLER = r"(?:,|;|/|and\b|it\b|is\b|could\b|might\b|be\b|else\b|also\b|\||[a-z] ?=)"
_JOINS = re.compile(rf"{_DRESSING}(?:(?:{_DOUBT}|{_FILLER}){_DRESSING}){{0,5}}", re.IGNORECASE)
_VALUE = r"(?:-?\d[\d./]{0,30}|\\[dt]?frac\{[^{}]{1,30}\}\{[^{}]{1,30}\})"
_VALUE_AFTER = re.compile(
    rf"{_DRESSING}(?:,?{_DRESSING}{_DOUBT}(?:{_DRESSING}(?:{_DOUBT}|{_FILLER})){{0,4}}{_DRESSING}({_VALUE})"
    rf"|, ?({_VALUE})(?=,|[ .]{{0,3}}(?:\n|$)))",
    re.IGNORECASE,
)
_VALUE_BEFORE = re.compile(rf"(?<![\w^_{{])({_VALUE})\$?(?:,? or|(,))[ $*]{{1,4}}$")
_NUMBER_FIRST = re.compile(r"[\s*$\\-]*\d+(?![\d.)]*[.)] )")  # "#### 18 eggs", but not "#### 1. Count the eggs"


@dataclass(frozen=True)
class _Found:
    start: int
    end: int
    text: str | None  # None if it was left unfinished
    enclosed: bool = False


def with_opening(context: str, reply: str) -> str:
    """The reply, with the `<think>` put back if the chat template opened it."""
    return "<think>" * context.rstrip().endswith("<think>") + reply


def outside_thinking(response: str) -> str:
    """What follows the last thinking block. One that is never closed runs to the end."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(response: str) -> str | None:
    """The last box, `####`, `Answer:`, `A:` or `<answer>` outside any thinking block, or None.

    Answers that stand side by side come back as one list, so that a hedge equals no single gold.
    """
    return ", ".join(final_answers(response)) or None


def final_answers(response: str, *, lettered: bool = False) -> list[str]:
    """The final answer, and any that are offered beside it. Where options are `lettered`, `A:` is no marker."""
    before, opened, _ = response.rpartition("</think>")[2].partition("<think>")
    text = "" if opened else before  # a model that went back to thinking has not given its final answer
    found: list[_Found] = []
    for marker in list(_MARKER.finditer(text))[-32:]:
        if not (lettered and marker["short"]) and (each := _read(text, marker, found)):
            found.append(each)
    if not found or not (last := found[-1]).text:
        return []
    answers = [last.text]
    if last.enclosed and (after := _VALUE_AFTER.match(text, last.end)):
        answers.append((after[1] or after[2]).rstrip("."))
    on_a_marked_line = len(found) > 1 and found[-2].end > last.start
    lead = _VALUE_BEFORE.search(text[max(0, last.start - 100) : last.start])
    if last.enclosed and lead and (on_a_marked_line or not lead[2]):
        answers.insert(0, lead[1])
    for earlier in reversed(found[:-1]):
        if earlier.end > last.start:  # the last one lies on its line, as in "Answer: 3 Answer: 4"
            if not (earlier.enclosed or last.enclosed) and re.search(r"\d", own := text[earlier.start : last.start]):
                answers.insert(0, undressed(own.partition(":")[2].strip(" ,;")))
            break
        between = text[earlier.end : last.start]
        on_its_own_line = "\n" in between and not re.search(_DOUBT, between, re.IGNORECASE)
        if not earlier.text or on_its_own_line or len(between) > 60 or not _JOINS.fullmatch(between):
            break
        answers.insert(0, earlier.text)
        last = earlier
    return list(dict.fromkeys(filter(None, answers)))


def gold_answer(text: str) -> str:
    """A gold as typed, or the final answer if it is a worked solution, as GSM8K's and MATH's are."""
    worked = "####" in text or "\\boxed" in text or "\\fbox" in text or "\nA:" in text
    return (worked and final_answer(text)) or text.strip()


def undressed(answer: str) -> str:
    """Without the Markdown, maths delimiters and full stop around it."""
    for _ in range(4):
        answer = answer.strip().strip("*_`").strip().removesuffix(".")
        for opening, closing in _WRAPPERS:
            inner = answer[len(opening) : -len(closing)]
            if inner and answer == opening + inner + closing and opening not in inner.replace("\\$", ""):
                answer = inner
    return answer.strip()


def _read(text: str, marker: re.Match[str], earlier: list[_Found]) -> _Found | None:
    """What a marker marks, or None if it turns out not to be one."""
    start, rest = marker.start(), text[marker.end() : marker.end() + MAX_ANSWER_CHARACTERS]
    if marker["box"]:
        length, inner = _boxed(rest)
        return _Found(start, marker.end() + length, inner and undressed(inner), enclosed=True)
    if marker["tag"]:
        inner, closed, _ = rest.partition("</answer>")
        return _Found(start, marker.end() + len(inner + closed), undressed(inner) if closed else None, enclosed=True)
    lead = text[max(0, start - 12) : start].rpartition("\n")[2]
    if (
        marker[0].startswith("answer")
        and lead.strip(" *_#`")
        and "final" not in lead.lower()
        and any(f.enclosed for f in earlier)
    ):
        return None  # after a box, "to check the answer: ..." is prose
    end, window = marker.end(), rest.partition("</answer>")[0]
    for number, line in enumerate(window.split("\n")):  # the answer may be below its marker
        end += len(line)
        if line.strip(" \t\r*_`$\\[]"):
            is_wordy = re.search(r"(?<![\\a-z])[A-Za-z]{3}", line) and not _NUMBER_FIRST.match(line)
            if marker["hashes"] and is_wordy and (earlier or text[end : end + 100].strip()):
                return None  # a Markdown heading
            is_cut = len(window) == MAX_ANSWER_CHARACTERS and end == marker.end() + len(window)
            return _Found(start, end, None if is_cut else undressed(line.removeprefix("- ") if number else line))
        end += 1
    return _Found(start, end, None)


def _boxed(rest: str) -> tuple[int, str | None]:
    """The length and content of a box's argument."""
    if bare := re.match(r" +([^\s${]+)", rest):  # \boxed 7
        return bare.end(), bare[1]
    if rest.lstrip().startswith("{"):
        depth = 0
        for brace in _BRACE.finditer(rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return brace.end(), rest[rest.index("{") + 1 : brace.start()]
    return len(rest), None
