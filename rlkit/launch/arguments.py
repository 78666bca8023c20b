"""The arguments of `rlkit.train`, as the overrides that a command line would have."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from rlkit.config import registry
from rlkit.config.passed import PREFIX, VALUE
from rlkit.core.errors import ConfigError
from rlkit.launch import merging
from rlkit.launch.quoting import PROSE, as_literal, in_quotes
from rlkit.run.source_reader import passed_sources

Overrides = str | Sequence[str] | Mapping[str, Any]
RewardArgument = str | Callable[..., Any]
Rewards = RewardArgument | Sequence[RewardArgument] | Mapping[str, Callable[..., Any]]
_WORD = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_][\w-]*", re.ASCII)


def command_line(
    overrides: Overrides, data: Any, eval_data: Any, rewards: Rewards | None
) -> tuple[list[str], dict[str, Any]]:
    """The arguments, and the objects that they name. The caller's overrides come last, so they can refine the rest."""
    objects: dict[str, Any] = {}
    if isinstance(overrides, Mapping):
        given = [_override(key, value, objects) for key, value in _flat(overrides, "")]
    else:
        given = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    if stray := [each for each in given if not isinstance(each, str)]:
        raise ConfigError(f"The overrides are a dict or a list of texts such as 'seed=1', and one is {stray[0]!r:.80}.")
    keys = {argument.partition("=")[0].lstrip("+") for argument in given}
    is_saved = any(argument.startswith("--config") or argument[:3] in ("-cd", "-cn", "-cp") for argument in given)
    implied = ["task=custom"] if data is not None and "task" not in keys and not is_saved else []
    for name, key, value in (("data", "task.train", data), ("eval_data", "task.eval", eval_data)):
        if value is not None:
            implied.append(_override(key, passed_sources(name, value, objects), objects))
    if rewards is not None:
        implied.append(_override("task.rewards", _rewards(rewards, objects), objects))
    for key in sorted(keys & {argument.partition("=")[0] for argument in implied}):
        if any(argument.startswith(f"{key}=") for argument in given):
            raise ConfigError(f"{key} is given both as an override and as an argument of rlkit.train. Drop one.")
    return [*implied, *given], objects


def _rewards(rewards: Rewards, objects: dict[str, Any]) -> dict[str, Any]:
    listed = [rewards] if isinstance(rewards, str) or callable(rewards) else rewards
    pairs = listed.items() if isinstance(listed, Mapping) else [(None, reward) for reward in listed]
    slot: dict[str, Any] = {}
    for given_name, reward in pairs:
        registered = [name for name, entry in registry.reward.entries.items() if entry.source is reward]
        if given_name is None and (isinstance(reward, str) or registered):
            slot[registered[0] if registered else str(reward)] = {}
        elif callable(reward):
            name = stem = given_name or _name_of(reward)
            while name in slot:
                name = f"{stem}_{len(slot) + 1}" if name == stem else f"{name}_"
            slot[name], objects[f"{PREFIX}{name}()"] = {"function": f"{PREFIX}{name}()"}, reward
        else:
            raise ConfigError(f"rewards: each is a function or the name of a reward, not {reward!r:.80}.")
    return slot


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a `partial`
    name = function.__name__ if inspect.isroutine(function) or inspect.isclass(function) else type(function).__name__
    return "reward" if name == "<lambda>" else name


def _flat(overrides: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """A section's keys are set one by one. A slot, a source or a schedule is a value as a whole."""
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        is_whole = merging.is_open(key.lstrip("+")) or merging.is_schedule(key, value)
        if isinstance(value, Mapping) and not is_whole:
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


def _override(key: str, value: Any, objects: dict[str, Any]) -> str:
    """Lists and mappings go round Hydra's grammar, whose keys can only be ASCII. The loader puts them back."""
    value = _plain(key, value)
    if isinstance(value, list | dict):
        objects[name := f"{VALUE}{len(objects)}"] = value
        return f"{key}={in_quotes(name)}"
    if isinstance(value, str):
        return f"{key}={value if _WORD.fullmatch(value) else in_quotes(value)}"
    return f"{key}={'null' if value is None else str(value).lower()}"


def _plain(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | PathLike):
        return as_literal(fspath(value)) if key.endswith(PROSE) else fspath(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise ConfigError(
        f"{key}: a config holds only numbers, text, lists and dicts, not {value!r:.80}. Pass data and reward "
        "functions as the arguments `data`, `eval_data` and `rewards`."
    )
