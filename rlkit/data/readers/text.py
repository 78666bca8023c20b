"""Opening a file as bytes or as text."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlkit.core.errors import ConfigError
from rlkit.data.readers.rows import MAX_ROW_CHARACTERS, too_large


def open_bytes(path: Path) -> Any:
    """Gzip is recognised by content, since a download is often unpacked and keeps its name."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Unicode, unless the user has named another encoding. Every kind of line end reads as a newline."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ConfigError(f"task.encoding: there is no encoding '{encoding}'. Use a name such as cp1252.") from None
    file = open_bytes(path)
    unicode = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding if encoding and unicode == "utf-8" else unicode)


def bounded_lines(file: IO[str], name: str, number: int = 1) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line
        number += 1
