"""Finding the final answer in a response. Every pattern here runs in time linear in the text."""

import re
from collections.abc import Callable
from dataclasses import dataclass

MAX_ANSWER_CHARACTERS = 1000

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b)|(?P<tag><answer>)|(?P<hashes>(?<!#)####(?!#))"
    r"|(?<![a-z])answer[*_`]{0,3} ?[:\uff1a]|(?P<short>(?<![^\n])[ *_`]{0,4}(?-i:A)[*_`]{0,3}:)",
    re.IGNORECASE,
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_WRAPPERS = (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ('"', '"'))
_NUMBER_FIRST = re.compile(r"[\s*$\\-]*\d+(?![\d.)]*[.)] )")  # "#### 18 eggs", but not "#### 1. Count the eggs"
_HARMONY_CHANNEL = re.compile(
    r"(?:<\|start\|>assistant[^<]{0,80})?<\|channel\|>((?:[^<]|<\|constrain\|>){0,80})(?:<\|message\|>)?"
)
_HARMONY_END = re.compile(r"<\|(?:end|return|call)\|>")
_OPENED_THINKING = re.compile(r"(?:<think>|<\|channel>thought|<\|channel\|>analysis<\|message\|>)$")

# A second answer may stand beside the final one. The two are then a list or a hedge.
_FORMATTING = r"(?:[\s$*_`()]|\\[()\[\]]|\\q?quad|\\text\{|\}){0,20}"
_DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
_ANY_DOUBT = rf"(?:{_DOUBT}|(?:oder|ou|oppure|или|veya|atau|hoặc)\b|或者?|还是|または|또는)"
_FILLER = r"(?:,|;|/|and\b|it\b|is\b|could\b|might\b|be\b|else\b|also\b|\||[a-z] ?=)"
_INDEX = r"(?:_\{?\w{1,3}\}?|[₀-₉\d])?"
_NAME = rf"(?:\\?[a-z]{{1,7}}{_INDEX} ?= ?)"
_VALUE = r"(?:-?\d[\d./]{0,30}|\\[dt]?frac\{[^{}]{1,30}\}\{[^{}]{1,30}\})"
_ANY_VALUE = rf"(?:-?\d{{0,9}}\\(?:sqrt\{{[^{{}}]{{1,30}}\}}|pi\b)|-?{_VALUE}(?:\\?%)?)"
_CONNECTIVES = re.compile(rf"{_FORMATTING}(?:(?:{_DOUBT}|{_FILLER}){_FORMATTING}){{0,5}}", re.IGNORECASE)
_MOVES_ON = re.compile(
    r"[.!?](?:\s|$)|[。\n]|\\(?:implies|Rightarrow|therefore)|所以|因此"
    r"|\b(?:but|wait|no|actually|rather|instead|so|thus|hence|therefore|then|gives?|giving|which|finally)\b",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnicht|不是|\\neq?|≠)(?: be| equal to| equal)?(?:[ $*]|\\\(){0,6}$")


@dataclass(frozen=True)
class _Found:
    start: int
    end: int
    text: str | None  # None if it was left unfinished
    enclosed: bool = False


@dataclass(frozen=True)
class _HedgeRule:
    joins: Callable[[str, bool], bool]  # of the text between two marked answers, and whether both are boxes or tags
    value_after: re.Pattern[str]  # an unmarked value that follows a box
    value_before: re.Pattern[str]


def with_opening(context: str, reply: str) -> str:
    """The reply, with the opening of its thinking block put back if the chat template wrote that."""
    opening = _OPENED_THINKING.search(context.rstrip()[-100:])
    return opening[0] + reply if opening else reply


def with_think_tags(response: str) -> str:
    """The response with gpt-oss's and Gemma 4's reasoning channels written as `<think>` blocks."""
    first, *channels = _HARMONY_CHANNEL.split(response)
    pieces = [first]
    for index in range(0, len(channels), 2):
        header, (message, *after) = channels[index], _HARMONY_END.split(channels[index + 1], maxsplit=1)
        if header.startswith("final") or (header.startswith("commentary") and "to=" in header):  # or a tool call
            pieces.append(message)
        else:
            is_closed = bool(after) or index + 2 < len(channels)
            pieces += ["<think>", message.replace("</think>", ""), "</think>" if is_closed else "", *after]
    return re.sub(r"<\|channel>(?:thought)?", "<think>", "".join(pieces)).replace("<channel|>", "</think>")


def outside_thinking(response: str) -> str:
    """What follows the last thinking block. A model that has not left its last one has said nothing yet."""
    text = with_think_tags(response).rpartition("</think>")[2]
    return "" if "<think>" in text else text


def final_answer(response: str) -> str | None:
    """The last box, `####`, `Answer:`, `A:` or `<answer>` outside any thinking block, or None.

    Answers that stand side by side come back as one list, so that a hedge equals no single gold.
    """
    return ", ".join(final_answers(response)) or None


def final_answers(response: str, *, lettered: bool = False) -> list[str]:
    """The final answer, and any that are offered beside it. Where options are `lettered`, `A:` is no marker."""
    text = outside_thinking(response)
    found = _marked(text, lettered=lettered)
    if found and found[-1].enclosed and _DENIAL.search(text[: found[-1].start][-30:]):
        return []  # the text before the box says that it is not the answer
    answers = _side_by_side(text, found, _IN_A_REPLY)
    return answers[:1] if len(set(answers)) == 1 else answers


def after_the_box(response: str) -> str:
    """The rest of the line that a final box is on, where its unit may stand."""
    text = outside_thinking(response)
    found = _marked(text)
    return text[found[-1].end :][:80].partition("\n")[0] if found and found[-1].enclosed else ""


def has_ended_its_answer(response: str) -> bool:
    """Whether the response marks a final answer that would be the same if the response went on."""
    text = outside_thinking(response)
    if not (found := _marked(text)):
        return False
    after = text[found[-1].end :]
    is_closed = found[-1].enclosed and text[: found[-1].end].endswith(("}", "</answer>"))
    return (is_closed or bool(after)) and not _leads_on(after)


def gold_answer(text: str) -> str:
    """A gold as typed, or the final answer if it is a worked solution, as GSM8K's and MATH's are."""
    if not ("####" in text or "\\boxed" in text or "\\fbox" in text or "\nA:" in text):
        return text.strip()
    solution = outside_thinking(text)
    answers = _side_by_side(solution, _marked(solution), _IN_A_SOLUTION)
    return ", ".join(dict.fromkeys(answers)) or text.strip()


def unformatted(answer: str) -> str:
    """Without the Markdown, maths delimiters and full stop around it."""
    for _ in range(4):
        answer = answer.strip().strip("*_`").strip()
        if not re.search(r"\.\d{3,30}\.{3}$", answer[-40:]):  # the dots of 0.333... are part of it
            answer = answer.removesuffix(".")
        for opening, closing in _WRAPPERS:
            inner = answer[len(opening) : -len(closing)]
            if inner and answer == opening + inner + closing and opening not in inner.replace("\\$", ""):
                answer = inner
    return answer.strip()


def _marked(text: str, *, lettered: bool = False) -> list[_Found]:
    found: list[_Found] = []
    for marker in list(_MARKER.finditer(text))[-32:]:
        if not (lettered and marker["short"]) and (each := _read(text, marker, found)):
            found.append(each)
    return found


def _side_by_side(text: str, found: list[_Found], rule: _HedgeRule) -> list[str]:
    """The last answer, with the marked answers and bare values that the rule puts beside it."""
    if not found or not (last := found[-1]).text:
        return []
    answers = [last.text]
    if last.enclosed and (after := rule.value_after.match(text, last.end)):
        answers.append((after["value"] or after["listed"]).rstrip("."))
    on_a_marked_line = len(found) > 1 and found[-2].end > last.start
    lead = rule.value_before.search(text[max(0, last.start - 100) : last.start])
    if last.enclosed and lead and (on_a_marked_line or not lead["comma"]):
        answers.insert(0, lead["value"])
    for earlier in reversed(found[:-1]):
        if earlier.end > last.start:  # the last one lies on its line, as in "Answer: 3 Answer: 4"
            if not (earlier.enclosed or last.enclosed) and re.search(r"\d", own := text[earlier.start : last.start]):
                answers.insert(0, unformatted(own.partition(":")[2].strip(" ,;")))
            break
        if not (earlier.text and rule.joins(text[earlier.end : last.start], earlier.enclosed and last.enclosed)):
            break
        answers.insert(0, earlier.text)
        last = earlier
    return list(filter(None, answers))


def _read(text: str, marker: re.Match[str], earlier: list[_Found]) -> _Found | None:
    """What a marker marks, or None if it turns out not to be one."""
    start, rest = marker.start(), text[marker.end() : marker.end() + MAX_ANSWER_CHARACTERS]
    if marker["box"]:
        length, inner = _boxed(rest)
        return _Found(start, marker.end() + length, inner and unformatted(inner), enclosed=True)
    if marker["tag"]:
        inner, closed, _ = rest.partition("</answer>")
        return _Found(start, marker.end() + len(inner + closed), unformatted(inner) if closed else None, enclosed=True)
    lead = text[max(0, start - 12) : start].rpartition("\n")[2]
    is_in_a_sentence = marker[0].startswith("answer") and lead.strip(" *_#`") and "final" not in lead.lower()
    if is_in_a_sentence and any(found.enclosed for found in earlier):
        return None  # after a box, "to check the answer: ..." is prose
    end, window = marker.end(), rest.partition("</answer>")[0]
    for number, line in enumerate(window.split("\n")):  # the answer may be below its marker
        end += len(line)
        if line.strip(" \t\r*_`$\\[]"):
            is_wordy = re.search(r"(?<![\\a-z])[A-Za-z]{3}", line) and not _NUMBER_FIRST.match(line)
            if marker["hashes"] and is_wordy and (earlier or text[end : end + 100].strip()):
                return None  # a Markdown heading
            is_cut = len(window) == MAX_ANSWER_CHARACTERS and end == marker.end() + len(window)
            return _Found(start, end, None if is_cut else unformatted(line.removeprefix("- ") if number else line))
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


def _leads_on(after: str) -> bool:
    """Whether the text after an answer stops where a second answer was to come, as "or" does."""
    doubt = rf"{_FORMATTING},?{_FORMATTING}{_ANY_DOUBT}[^\n.]*"
    next_in_a_list = rf"[ $]*,[ $]*|[ $,]*(?:and [ $]*)?(?:{_NAME}?\\b?o?x?e?|{_NAME})"
    return len(after) < 100 and bool(re.fullmatch(f"{doubt}|{next_in_a_list}", after, re.IGNORECASE))


def _only_connectives(between: str, enclosed: bool) -> bool:
    on_its_own_line = "\n" in between and not re.search(_DOUBT, between, re.IGNORECASE)
    return not on_its_own_line and len(between) <= 60 and bool(_CONNECTIVES.fullmatch(between))


def _nothing_moves_on(between: str, enclosed: bool) -> bool:
    """A later box replaces an earlier one only after a new sentence or a word such as "but", and never after "or"."""
    if not enclosed or len(between) > 200:
        return _only_connectives(between, enclosed)
    if re.search(rf"(?<![a-z]){_ANY_DOUBT}", between[:30], re.IGNORECASE) and len(between) <= 80:
        return not re.search(r"\bor rather\b", between)
    words = re.findall(r"(?<![\\\w])[^\W\d_]{2,}", between)
    return set(words) <= {"and"} or not _MOVES_ON.search(between)


def _value_after(doubt: str, filler: str, value: str) -> re.Pattern[str]:
    return re.compile(
        rf"{_FORMATTING}(?:,?{_FORMATTING}{doubt}(?:{_FORMATTING}(?:{doubt}|{filler})){{0,4}}{_FORMATTING}(?P<value>{value})"
        rf"|, ?(?P<listed>{value})(?=,|[ .]{{0,3}}(?:\n|$)))",
        re.IGNORECASE,
    )


# A worked solution is trusted not to hedge: it may name a root that it discards, and box a step on the way.
_IN_A_SOLUTION = _HedgeRule(
    _only_connectives,
    _value_after(_DOUBT, _FILLER, _VALUE),
    re.compile(rf"(?<![\w^_{{])(?P<value>{_VALUE})\$?(?:,? or|(?P<comma>,))[ $*]{{1,4}}$"),
)
# In "2x = 10, or x = 5" the "or" means "that is". It offers a choice only between two values of one variable.
_IN_A_REPLY = _HedgeRule(
    _nothing_moves_on,
    _value_after(_ANY_DOUBT, f"(?:{_NAME}|{_FILLER})", _ANY_VALUE),
    re.compile(
        rf"(?:(?<![\w+*/-])(?<![+*/-] )(?P<name>\\?[a-z]+){_INDEX} ?= ?)?"
        rf"(?<![\w^_{{])(?P<value>{_ANY_VALUE})(?:\$|\\\))?"
        rf"(?:,? ?{_ANY_DOUBT}(?: {_DOUBT})?(?:[ $*]|\\\(){{0,4}}(?:(?P=name){_INDEX} ?= ?)?|(?P<comma>,)[ $*]{{1,4}})$"
    ),
)
