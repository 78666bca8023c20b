"""Failures that the user can act on. A command prints them without a traceback. Also, words for messages."""

import difflib
import traceback
from collections.abc import Iterable


class RunError(Exception):
    """A run cannot go on, and the message says why."""

    exit_status = 1


class ConfigError(RunError):
    """A mistake in config or data. The message names the key, or the file and row, and the remedy."""

    exit_status = 2


class ComponentError(RunError):
    """A component raised an exception, or a reward returned something that is no score."""


class OutOfMemory(RunError):
    """A chunk of work did not fit. Nothing has changed, so a smaller one may be tried."""

    def __init__(self, message: str, sequences: int = 1, size: int = 1) -> None:
        super().__init__(message)
        self.sequences, self.size = sequences, size  # `size` is in the unit of the limit that made the chunk


class CorruptWeights(RunError):
    """The weights cannot be trusted, so they must not displace a checkpoint."""


class WorkerLost(CorruptWeights):
    """A worker has died or stalled, and what it held is gone."""


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C has stopped a run."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.exit_status = 128 + signal


def describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    choices = sorted(known)
    # difflib counts swapped letters as two mistakes and another case as one for each letter, so those come first.
    same_letters = [choice for choice in choices if sorted(choice.lower()) == sorted(name.lower())]
    rearranged = difflib.get_close_matches(name.lower(), same_letters, n=1, cutoff=0.5)
    if nearest := rearranged or difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
