"""Values that the shell has already unquoted, made fit for Hydra's override grammar."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlkit.core.errors import ConfigError

# Their values are prose, in which a comma starts no sweep and braces make no mapping.
PROSE = (".system_prompt", ".prompt_template", ".instruction", ".rewards.regex.pattern")  # how their keys end
_TASK_OR_SOURCE = re.compile(rf"\+*task(\.(train|eval)(\.[^.]+)?)?({'|'.join(map(re.escape, PROSE))})")
_PATHS = ("output_dir", "model.path", "task.train", "task.eval")


def quoted(override: str, *, sweeping: bool) -> str:
    """The override as it is if Hydra reads it, and otherwise with its text in quotes: `output_dir=résultats (2)`."""
    key, equals, value = override.partition("=")
    is_prose = _TASK_OR_SOURCE.fullmatch(key) and not sweeping and value != "null"
    if is_prose and not (value[:1] in "'\"" and _parses(override)):
        return f"{key}={in_quotes(as_literal(value))}"
    if key.lstrip("+") in _PATHS and equals and not value:
        raise ConfigError(f"{key} was given no value. Is a shell variable unset?")
    if key.lstrip("+") in _PATHS and re.fullmatch(r"[-+\d._,e]+", value):  # `0.20` is a name, and not 0.2
        return f"{key}={','.join(map(in_quotes, value.split(',') if sweeping else [value]))}"
    if _parses(override):
        return override
    if not equals or not _parses(f"{key}=x"):
        raise ConfigError(f"Cannot read '{override}'. An override is written key=value, as in trainer.steps=10.")
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{_each_quoted(value[1:-1])}]"
    return f"{key}={_each_quoted(value) if sweeping else in_quotes(value)}"


def _each_quoted(values: str) -> str:
    return ",".join(value if _parses(f"x={value}") else in_quotes(value.strip()) for value in values.split(","))


def as_literal(text: str) -> str:
    """So that nothing in it is an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
