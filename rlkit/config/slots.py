"""The forms in which a config may name components."""

from typing import Any

# Where the slots are in the config.
SINGLE = ("algorithm.advantage", "algorithm.loss", "algorithm.aggregator", "task.generator", "task.environment")
MULTIPLE = ("algorithm.filters", "algorithm.shapers", "algorithm.weighters", "task.rewards", "task.tools")
OF_A_SOURCE = ("rewards", "environment", "tools")  # those of the task's that a source may replace
DEFAULT_FUNCTION = "compute_score"  # of a reward file; it is verl's


def as_mapping(slot: Any) -> dict[str, Any]:
    """A name, a list of names or a mapping, as a mapping from name to parameters."""
    if slot is None or slot is False or slot == "":
        return {}
    if isinstance(slot, str):
        return {slot: {}}
    if isinstance(slot, dict):
        return {name: {} if entry is None or entry is True or entry == "" else entry for name, entry in slot.items()}
    if not isinstance(slot, list) or not all(isinstance(item, str | dict) for item in slot):
        raise ValueError("must be a name, a list of names, or a mapping from name to parameters")
    pairs = [pair for item in slot for pair in as_mapping(item).items()]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("names a component twice")
    return dict(pairs)


def entries(slot: Any) -> dict[str, Any]:
    """The slot's entries, in order, less those that `false` removes."""
    return {name: entry for name, entry in as_mapping(slot).items() if entry is not False}


def removed(slot: Any) -> list[str]:
    return [name for name, entry in as_mapping(slot).items() if entry is False]


def is_path(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def short_name(path: str) -> str:
    """What a reward that was given by path is logged as."""
    return (path.rpartition(":")[2] if ":" in path else DEFAULT_FUNCTION) if is_path(path) else path
