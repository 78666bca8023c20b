"""Writing files so that a crash, or a power cut, leaves either the old content or the new."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def is_full_disk(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cause_of(error: OSError) -> str:
    return f"the disk is full ({error.strerror})" if is_full_disk(error) else error.strerror or str(error)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors and tokenizers report the system's errors as text. Within this they are raised as `OSError`."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
        raise


def read_json(path: Path) -> dict[str, Any]:
    """It is empty unless the file holds an object."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def read_versioned(path: Path, key: str, newest: int, subject: str) -> dict[str, Any] | None:
    """None unless the file holds an object with a format number under `key`. A later format is refused."""
    content = read_json(path)
    if not isinstance(found := content.get(key), int):
        return None
    if found > newest:
        raise ConfigError(f"{subject} {found}, and this rlkit reads up to {newest}. Upgrade it.")
    return content
