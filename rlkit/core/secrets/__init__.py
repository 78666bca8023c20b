"""What counts as a secret, and the one place that decides how it is stored, shown and compared.

A secret is stored and shown as a reference to an environment variable, `${oc.env:NAME}`, and is not compared. One
that was typed out gets a variable for the length of the launch. Where a variable gives a component a value that may
or may not be a key, the value is hidden in the same way and compared by a digest.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from rlkit.core.secrets.credentials import (
    Span,
    could_be_key,
    is_certain,
    is_named_secret,
    is_number,
    is_parameter,
    is_path,
    is_secret_variable,
    may_be_secret,
    secret_spans,
)

UNCOMPARED = "[secret]"
DIGEST = re.compile(r"\[hidden [0-9a-f]{8}\]")
REFERENCE = re.compile(r"\$\{oc\.env:\s*['\"]?(\w+)['\"]?\s*(?:,([^{}]*))?\}")
_STAND_IN = re.compile("|".join([REFERENCE.pattern, DIGEST.pattern, re.escape(UNCOMPARED)]))
SHORTEST = 6  # a shorter secret, such as `none`, is hidden where the config has it and not wherever the word occurs
_Rest = Callable[[str, bool], str]  # given each piece between the secrets, and whether a secret follows it


@dataclass(frozen=True)
class _Known:
    variable: str
    compared: str  # what stands for it when two configs are compared

    @property
    def reference(self) -> str:
        return f"${{oc.env:{self.variable}}}"


_known: dict[str, _Known] = {}  # by value
_lent: list[str] = []  # the variables that were set for typed secrets
_noticed: set[str] = set()  # on a command line that may never become a config


@contextmanager
def launching() -> Iterator[None]:
    """Around a launch. The environment's keys are known from the start, since a plugin may read them itself."""
    _known.clear()
    _noticed.clear()
    for variable, value in sorted(os.environ.items()):
        if is_named_secret(variable, value) and could_be_key(value):
            _known.setdefault(value.strip(), _Known(variable, UNCOMPARED))
    try:
        yield
    finally:
        while _lent:
            os.environ.pop(_lent.pop(), None)


def notice(text: str) -> None:
    """Hide the secrets of this text from now on."""
    _noticed.update(text[start:end] for start, end in _recognised("", text) if end - start >= SHORTEST)


def protected(key: str, value: Any) -> Any:
    """An unresolved value of the config, with a reference in place of each secret that it spells out."""
    if not isinstance(value, str):
        return _replaced(key, value, _reference)
    references = list(REFERENCE.finditer(value))
    resolved = REFERENCE.sub(lambda match: os.environ.get(match[1], ""), value)
    places = [resolved[start:end] for start, end in _recognised(key, resolved)]
    for match in references:
        if given := os.environ.get(match[1], "").strip():
            _classify(key, match[1], given, in_a_secrets_place=any(given in place for place in places))
    # What lies within an interpolation is not spelt out, except for a variable's default.
    blanked = re.sub(r"\$\{.*?\}+", lambda match: "\0" * len(match[0]), value)
    spans = [(start, end) for start, end in _spans(key, blanked) if "\0" not in blanked[start:end]]
    for match in references:
        default = (match[2] or "").strip(" '\"")
        if _recognised(key, default) or is_named_secret(match[1], default):
            start = value.index(default, match.start(2))
            spans.append((start, start + len(default)))
    return _joined(value, sorted(spans), lambda secret: _reference(key, secret), _before_interpolation)


def stored(config: Any) -> Any:
    """A resolved config as it is saved: it has references, and its other text is not interpolated a second time."""
    return _mapped("", config, lambda key, value: _replaced(key, value, _reference, _escaped))


def shown(value: Any, key: str = "") -> Any:
    """Values of a config, a component's parameters say, for people to read."""
    return _mapped(key, value, lambda key, leaf: _replaced(key, leaf, _label))


def compared(value: Any, key: str = "") -> Any:
    """Values of a config as a run's record has them. A new key leaves them the same."""
    return _mapped(key, value, lambda key, leaf: _replaced(key, leaf, _stand_in))


def cleaned(earlier: Any, present: Any, form: Callable[[Any, str], Any], key: str = "") -> Any:
    """What an earlier release stored, in the `form` (`shown` or `compared`) that the present values have.

    It may spell out a key that has since been replaced, which only its place gives away.
    """
    if isinstance(earlier, dict) and isinstance(present, dict):
        return {n: cleaned(item, present.get(n), form, f"{key}.{n}".lstrip(".")) for n, item in earlier.items()}
    if isinstance(earlier, list) and isinstance(present, list) and len(earlier) == len(present):
        return [cleaned(old, new, form, key) for old, new in zip(earlier, present, strict=True)]
    if isinstance(present, str) and DIGEST.fullmatch(str(earlier)) and earlier == _digest(present):
        return present  # it has since become the name of a file
    is_spelt_out = isinstance(earlier, str) and not _STAND_IN.search(earlier)
    if not (is_spelt_out and isinstance(present, str) and _STAND_IN.search(present)):
        return form(earlier, key)
    around = _STAND_IN.sub("\0", present).split("\0")
    if not DIGEST.search(present) and re.fullmatch(r"\S+".join(map(re.escape, around)), earlier):
        return present
    return present if form(earlier, key) == present else "[hidden]"


def hidden(value: Any) -> Any:
    """Any text, or lists and dicts of it, without the secrets that are known."""
    return _mapped("", value, lambda _, leaf: _hidden_text(leaf) if isinstance(leaf, str) else leaf)


def revealed(text: str) -> str:
    """The reverse of `hidden`, with the values that the variables have now."""
    values = {known.variable: value for value, known in _known.items()}
    return REFERENCE.sub(lambda match: values.get(match[1], match[0]), text)


def unresolvable(text: str) -> str:
    """Unresolved text without its references to secrets."""
    variables = {known.variable for known in _known.values()}
    return REFERENCE.sub(lambda match: match[1] if match[1] in variables else match[0], text)


def _hidden_text(text: str) -> str:
    for value in sorted({*_known, *_noticed}, key=len, reverse=True):
        for form in (value, quote(value, safe="", errors="replace")):
            if spans := _occurrences(form, text):
                text = _joined(text, spans, lambda found: _label("", found))
    return text


def _classify(key: str, variable: str, value: str, *, in_a_secrets_place: bool) -> None:
    """Decide about a variable that the config reads. A path or a number stays part of the experiment."""
    if is_path(value) or (is_number(value) and not is_certain(key)):
        return
    named = is_secret_variable(variable, value) or (may_be_secret(variable) and may_be_secret(key))
    if in_a_secrets_place or named or _recognised("", value) == [(0, len(value))]:
        _known[value] = _Known(variable, UNCOMPARED)
    elif parts := _recognised("", value):  # such as a URL with a password, whose host is still compared
        _noticed.update(value[start:end] for start, end in parts)
        _known[value] = _Known(variable, _joined(value, parts, lambda _: UNCOMPARED))
    elif is_parameter(key) and (could_be_key(value) or may_be_secret(variable)) and value not in _known:
        _known[value] = _Known(variable, _digest(value))


def _digest(value: str) -> str:
    """Slow and short, so that a weak password cannot be read back from it."""
    return f"[hidden {hashlib.pbkdf2_hmac('sha256', os.fsencode(value), b'rlkit', 200_000, 4).hex()}]"


def _reference(key: str, secret: str) -> str:
    if secret not in _known:
        words = [word for word in key.split(".") if not word.isdigit()][-2:]
        variable = re.sub(r"[^A-Z0-9]+", "_", "_".join(["rlkit", *(w.rpartition(":")[2] for w in words)]).upper())
        while variable in os.environ:
            variable += "_2"
        os.environ[variable] = secret
        _lent.append(variable)
        _known[secret] = _Known(variable, UNCOMPARED)
    return _known[secret].reference


def _label(key: str, secret: str) -> str:
    return _known[secret].reference if secret in _known else UNCOMPARED


def _stand_in(key: str, secret: str) -> str:
    return _known[secret].compared if secret in _known else UNCOMPARED


def _spans(key: str, text: str) -> list[Span]:
    """Where the text of this key has a secret. A known one takes precedence, since it has a variable."""
    known = [span for value in sorted(_known, key=len, reverse=True) for span in _occurrences(value, text)]
    return _disjoint(known + _recognised(key, text))


def _recognised(key: str, text: str) -> list[Span]:
    taken = [match.span() for match in _STAND_IN.finditer(text)]
    return [span for span in _disjoint(taken + secret_spans(key, text)) if span not in taken]


def _occurrences(value: str, text: str) -> list[Span]:
    if len(value) < SHORTEST or value not in text:
        return []
    pattern = re.escape(value) if len(value) >= 12 else rf"(?<!\w){re.escape(value)}(?!\w)"
    return [match.span() for match in re.finditer(pattern, text)]


def _disjoint(spans: list[Span]) -> list[Span]:
    """In the text's order. Of two that overlap, the one that is listed first stays."""
    kept: list[Span] = []
    for start, end in spans:
        if all(end <= other_start or other_end <= start for other_start, other_end in kept):
            kept.append((start, end))
    return sorted(kept)


def _replaced(key: str, value: Any, by: Callable[[str, str], str], rest: _Rest = lambda text, _: text) -> Any:
    if type(value) is int and is_certain(key):  # a key or password that happens to be all digits
        return by(key, str(value))
    if not isinstance(value, str):
        return value
    return _joined(value, _spans(key, value), lambda secret: by(key, secret), rest)


def _joined(text: str, spans: list[Span], by: Callable[[str], str], rest: _Rest = lambda text, _: text) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [rest(text[done:start], True), by(text[start:end])]
        done = end
    return "".join([*pieces, rest(text[done:], False)])


def _before_interpolation(text: str, is_followed: bool) -> str:
    """OmegaConf reads backslashes before `${` as escapes."""
    return re.sub(r"(\\+)$", r"\1\1", text) if is_followed else text


def _escaped(text: str, is_followed: bool) -> str:
    return _before_interpolation(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), is_followed)


def _mapped(key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(f"{key}.{name}".lstrip("."), item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(key, item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(key, value)
