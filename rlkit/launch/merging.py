"""How files and assignments change slots and schedules. Hydra alone would merge them, so `filters={}` would be lost."""

import re
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from rlkit.config import slots
from rlkit.config.schedule import KINDS
from rlkit.config.settings import SourceSettings
from rlkit.core.errors import ConfigError, suggest

SLOTS = slots.SINGLE + slots.MULTIPLE
REWARDS = "task.rewards"
_IN_REWARDS = re.compile(r"(task\.(?:(?:train|eval)\.(?:[^.]+\.)?)?rewards)\.(.+)")
_SOURCES = ("train", "eval")  # in `task`; they are replaced whole, like a schedule
# rlkit does not know the keys of these.
_FREE_FORM = ("model.chat_template_kwargs", "model.processor_kwargs", "models", "task.train", "task.eval")


def merge_file(config: DictConfig, layer: DictConfig) -> None:
    """Merge one file over the config so far.

    A name, a list or `{}` replaces a slot. A mapping changes or adds entries, except that in a slot for one entry
    it also takes the place of any other. An empty entry has its defaults. A schedule replaces a schedule.
    """
    values: Any = OmegaConf.to_container(layer)
    for key in SLOTS:
        section, name = key.split(".")
        if not isinstance(values.get(section), dict) or name not in values[section]:
            continue
        given = values[section][name]
        if key == REWARDS and isinstance(given, dict):
            given = {reward_entry(config, entry): parameters for entry, parameters in given.items()}
        values[section][name] = _normal(key, given)
        if isinstance(inherited := OmegaConf.select(config, key, throw_on_resolution_failure=False), DictConfig):
            for entry in list(inherited):
                merges = isinstance(given, dict) and bool(given) and (entry in given or key in slots.MULTIPLE)
                if not merges or given.get(entry, True) in ({}, None):
                    del inherited[entry]
    if isinstance(values.get("task"), dict) and "task" in config:
        config.task.update(dict.fromkeys(values["task"].keys() & _SOURCES))
    _clear_schedules(config, values)
    config.merge_with(values)


def is_open(key: str) -> bool:
    """Whether the key is a slot or lies below one, where entries may be added without a `+`."""
    return any(f"{key}.".startswith(f"{root}.") for root in SLOTS + _FREE_FORM)


def is_schedule(key: str, value: Any) -> bool:
    return key.rpartition(".")[2] in KINDS or (isinstance(value, dict) and any(kind in value for kind in KINDS))


def assign(config: DictConfig, key: str, value: Any) -> None:
    """Replace whatever is at the key."""
    parent, _, last = key.rpartition(".")
    if last in KINDS and isinstance(value, list):
        key, value = parent, {last: value}
    section, name, below, *_ = [*key.split("."), "", ""]
    if section == "task" and name in _SOURCES and below:
        with open_dict(config):
            _open_source(config, f"task.{name}", key.split(".")[2:])
    with open_dict(config):
        slot, within = found.groups() if (found := _IN_REWARDS.fullmatch(key)) else ("", "")
        if slot and (entry := reward_entry(config, short := within.partition(".")[0], slot)) != short:
            # OmegaConf would take the dots in the path for levels, so the entry is changed under its short name.
            rewards = OmegaConf.select(config, slot)
            renamed = OmegaConf.create({short: rewards[entry]})
            OmegaConf.update(renamed, within, value, merge=False, force_add=True)
            rewards[entry] = renamed._get_node(short)
            return
        OmegaConf.update(config, key, _normal(key, value) if key in SLOTS else value, merge=False, force_add=True)


def reward_entry(config: DictConfig, name: str, slot: str = REWARDS) -> str:
    """The entry of `task.rewards` that a name stands for: `judge` is also the name of `FILE.py:judge`."""
    rewards = OmegaConf.select(config, slot, throw_on_resolution_failure=False)
    entries = [str(entry) for entry in rewards] if isinstance(rewards, DictConfig) else []
    if name in entries:
        return name
    return next((entry for entry in entries if slots.short_name(entry) == name), name)


def _open_source(config: DictConfig, key: str, below: list[str]) -> None:
    """Make ready for an assignment below a source, so that `task.train.split=test` keeps the path.

    A source's slot becomes a mapping too, at first the task's, so that a parameter for one entry keeps the others.
    """
    source, (field, *rest) = OmegaConf.select(config, key), below
    if isinstance(source, str) and field in SourceSettings.model_fields:
        OmegaConf.update(config, key, {"path": source}, merge=False)
    elif isinstance(source, str) and key.count(".") > 1:
        raise ConfigError(f"{key}.{field}: unknown key. {suggest(field, SourceSettings.model_fields)}")
    elif isinstance(source, ListConfig) and not field.isdigit():
        raise ConfigError(f"{key}.{field}: {key} is a list. Give the source's place in it, as in {key}.0.{field}.")
    inner = OmegaConf.select(config, f"{key}.{field}") if rest else None
    if field in slots.OF_A_SOURCE and rest and not isinstance(inner, DictConfig):
        if inner is None and (field != "environment" or rest[0] in config.task.environment):
            inner = config.task[field]
        given = OmegaConf.to_container(inner) if OmegaConf.is_config(inner) else inner
        OmegaConf.update(config, f"{key}.{field}", _normal(f"{key}.{field}", given), merge=False)
    elif inner is not None and field not in SourceSettings.model_fields:
        _open_source(config, f"{key}.{field}", rest)


def _normal(key: str, slot: Any) -> Any:
    if isinstance(slot, str) and slot.startswith("${"):
        return slot
    try:
        return slots.as_mapping(slot)
    except ValueError as error:
        raise ConfigError(f"{key}: {error} (given: {slot!r})") from None


def _clear_schedules(config: DictConfig, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(node := config._get_node(key, validate_access=False), DictConfig):
            if any(kind in value for kind in KINDS):
                config[key] = None
            elif isinstance(node._value(), dict):  # and not null, ??? or an interpolation
                _clear_schedules(node, value)
