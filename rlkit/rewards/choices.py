"""Multiple choice: which option a response picks."""

import re
from string import ascii_uppercase

from rlkit.data.extraction import MAX_ANSWER_CHARACTERS, final_answers, outside_thinking, unformatted

_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_INTRODUCTION = re.compile(r"^(?:the )?(?:final |correct |right )?(?:answer|option|choice) is:? ", re.IGNORECASE)
_LETTER_FIRST = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?[(\[]?(?P<letter>[A-Z](?![\w'])|[a-z](?=[)\].:]|$))"
    r"(?P<stop>[)\].:,]*)[\s(\u2013\u2014-]*(?P<rest>.*)",
    re.DOTALL,
)
_LETTER_LAST = re.compile(
    r"(?P<rest>.+?)[\s,]*(?:[(\[](?:[Oo]ption )?|[,\u2013\u2014-] |(?:which is )?[Oo]ption )(?P<letter>[A-Za-z])[)\]]?"
)
_ANOTHER_LETTER = re.compile(r"(?<![\w'.-])(?:[B-HJ-Z](?![\w'-])|[AI](?![\w'-]| (?!(?:is|or|and)\b)[a-z]))")
_DOUBT = re.compile(
    r"\?|\b(?:or|maybe|perhaps|possibly|either|unsure|wrong|incorrect|not (?:the answer|correct|right|sure|it))\b"
)
_REASON = re.compile(r"\b(?:because|since)\b")


def chosen(response: str, options: tuple[str, ...]) -> str | None:
    """The option that the final answer, or else the whole response, names by its letter, its text or both."""
    given = ", ".join(final_answers(response, lettered=True)) or outside_thinking(response)[:MAX_ANSWER_CHARACTERS]
    given = _plain(_INTRODUCTION.sub("", _plain(given)))
    by_letter = dict(zip(ascii_uppercase, options, strict=False))
    by_text = {_plain(option).casefold(): option for option in options}
    first, last = _LETTER_FIRST.fullmatch(given), _LETTER_LAST.fullmatch(given)
    if first and first["rest"] and given.casefold() in by_text:  # an option may itself open with "A"
        return by_text[given.casefold()]
    if first and first["letter"].upper() in by_letter:
        letter = first["letter"].upper()
        if _stands_by(letter, _plain(first["rest"]), by_letter, is_set_off=bool(first["stop"])):
            return by_letter[letter]
    if last and (option := by_letter.get(last["letter"].upper())) and _is_text_of(option, last["rest"]):
        return option
    return by_text.get(given.casefold())


def _stands_by(letter: str, rest: str, by_letter: dict[str, str], *, is_set_off: bool) -> bool:
    """Whether what follows a letter is its option's text or a sentence, and offers no other option."""
    own = _plain(by_letter[letter])
    if not rest or _is_text_of(own, rest) or _is_text_of(own, rest.removesuffix(")")) or _REASON.match(rest):
        return True
    claim = _REASON.split(rest, maxsplit=1)[0]
    others = [_plain(option) for each, option in by_letter.items() if each != letter]
    if any(_mention(other).search(claim) for other in others if _mention(own).search(other)):
        return False  # "New York", where the letter's own option is "York"
    remark, mentions = _mention(own).subn(" ", claim)
    offers_another = any(_mention(other).search(remark) for other in others) or any(
        each in by_letter and each != letter for each in _ANOTHER_LETTER.findall(remark)
    )
    is_denied = re.search(r"\b(?:not|no)\s*$", _mention(own).split(claim, maxsplit=1)[0], re.IGNORECASE)
    if offers_another or is_denied or _DOUBT.search(remark.casefold()):
        return False
    is_sentence = len(re.findall(r"[^\W\d_]{2,}", remark)) >= 3
    is_confirmed = bool(re.fullmatch(r"is (?:the )?(?:correct|right)(?: \w+)?", rest))
    return is_confirmed or (is_set_off and (mentions > 0 or is_sentence))


def _mention(option: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.-]){re.escape(option)}(?!\w|[./]\d)", re.IGNORECASE)


def _is_text_of(option: str, text: str) -> bool:
    return _plain(text).casefold() == _plain(option).casefold()


def _plain(text: str) -> str:
    return unformatted(_STYLE.sub(r"\1", text).replace("**", "").replace("\\ ", " ").replace("。", "."))
