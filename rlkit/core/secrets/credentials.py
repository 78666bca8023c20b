"""Telling a key or a password by its name or its form. `secrets` decides what becomes of one."""

import os
import re

Span = tuple[int, int]

_IN_A_SLOT = re.compile(
    r"(algorithm\.(advantage|loss|aggregator|filters|shapers|weighters)|eval\.rewards"
    r"|task\.((train|eval)\.(.+\.)?)?(generator|environment|rewards|tools))\."
)

# Names, in snake case. The first kind always holds a secret, and the second does if its value could be a key.
_CERTAIN = re.compile(
    r"(^|_)((api|access|secret|private|subscription|licen[sc]e|auth)_?keys?|(api|access|auth|bearer|refresh|hf)_?token"
    r"|(api|client)_?secret|password|passwd|passphrase|authorization|credentials?|cookie)$"
)
_POSSIBLE = re.compile(r"(^|_)(key|token|secret|auth|pass|pwd?|creds?|bearer|sig|signature|jwt|pat)$")
_HARMLESS = re.compile(r"(^|_)(prompt|answer|image|column|field|label|sort|stop|start|end|eos|bos|pad)_(key|token)$")
# In text, whatever its name. The secret is the first group.
_FORMS = [
    re.compile(r"://[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"https?://([^\s/:@]{8,})@"),
    re.compile(r"\b(?i:bearer|basic|token) +(?=[A-Za-z]*[\d_-])([\w.~+/=-]{8,})"),
    re.compile(
        r"(?<![\w/.-])(sk-[\w-]{8,}|(?:hf|gh[opsu]|gsk|sk_live)_[A-Za-z0-9]{16,}|(?:AKIA|AIza|xox.-)[\w-]{16,})"
    ),
]
# `name=value`, `name: value` or `--name value`: in a URL's query, a header, a command or an override.
_ASSIGNED = re.compile(r"""(?<![\w.-])(?=(?:(--[\w-]+) +|([\w.-]+)["']?[:=]( *))["']?([^\s,;&"'\\{}\[\]]+))""")
_SCHEME = re.compile(r"(?i:bearer|basic|token)( +|$)")
_NO_VALUE = ("", "$", "???", "null", "none", "true", "false", "empty", "dummy")  # `$` opens an escaped reference


def secret_spans(key: str, text: str) -> list[Span]:
    """Where the text of this key has what a name or a form gives away. The spans may overlap."""
    spans = [match.span(1) for form in _FORMS for match in form.finditer(text)]
    for match in _ASSIGNED.finditer(text):
        name, is_prose, value = match[1] or match[2], bool(match[3]), match[4]
        if is_named_secret(name, value) and not _SCHEME.match(value) and (could_be_key(value) or not is_prose):
            spans.append(match.span(4))
    start = scheme.end() if (scheme := _SCHEME.match(text)) else 0
    value = text[start:].rstrip()
    is_random_header = "header" in key.lower() and re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w=-]{16,}", value)
    if is_random_header or is_named_secret(key, value):
        spans.insert(0, (start, start + len(value)))
    return spans


def is_named_secret(name: str, value: str) -> bool:
    if value.lower() in _NO_VALUE or not may_be_secret(name):
        return False
    if is_certain(name):
        return not os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111  (Path raises on a long name)
    if _snake(name).endswith("key"):  # which more often names a column
        return could_be_key(value)
    return could_be_key(value) or bool(re.fullmatch(r"\w{12,}", value))


def is_secret_variable(name: str, value: str) -> bool:
    """Variables often have more words after the one that tells, as `OPENAI_KEY_PROD` has."""
    words = name.split("_")
    beginnings = ("_".join(words[:count]) for count in range(1, len(words)))
    return is_named_secret(name, value) or (could_be_key(value) and any(map(may_be_secret, beginnings)))


def is_certain(name: str) -> bool:
    return bool(_CERTAIN.search(_snake(name)))


def may_be_secret(name: str) -> bool:
    if name.startswith("task.") and not is_parameter(name):  # its keys name columns
        return False
    name = _snake(name)
    return bool(_CERTAIN.search(name) or (_POSSIBLE.search(name) and not _HARMLESS.search(name)))


def could_be_key(value: str) -> bool:
    """It is long enough, and is no word, column name, markup, number or path."""
    is_name = re.fullmatch(r"([A-Za-z]{1,11}|[a-z]+([_.][a-z]+)+)_?\d?", value)
    is_token = re.fullmatch(r"[^\s<>\\{}\[\]\0]{8,}", value.strip())
    return bool(is_token) and not (is_name or is_number(value) or is_path(value))


def is_parameter(key: str) -> bool:
    """Whether it is a component's or a library's, whose meaning rlkit does not know."""
    return "_kwargs." in key or bool(_IN_A_SLOT.match(key))


def is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", value))


def is_path(value: str) -> bool:
    """It need not exist yet, unless it has a random-looking part, as a key with a slash in it does."""
    has_the_form = re.fullmatch(r"[\w.~/-]*(/[\w.-]*|\.[a-z]{2,7})", value) and not re.search(r"[^\W_]{16}", value)
    return bool(has_the_form) or os.path.exists(value)  # noqa: PTH110


def _snake(name: str) -> str:
    """The last part of a dotted key, without a number at its end: `headers.X-ApiKey2` is `x_api_key`."""
    last = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower())
    return "_".join(words)
