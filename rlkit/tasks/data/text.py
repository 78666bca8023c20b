"""Opening a file as text, whatever it was saved as."""

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlkit.core.errors import ConfigError
from rlkit.tasks.data.rows import MAX_ROW_CHARACTERS, Note, too_large

_CHUNK = 1 << 20
_MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_bytes(path: Path) -> Any:
    """Gzip is recognised by content, since a download is often unpacked and keeps its name."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def open_text(path: Path, note: Note) -> IO[str]:
    """Every kind of line end reads as a newline."""
    return io.TextIOWrapper(open_bytes(path), _encoding(path, note))


def bounded_lines(file: IO[str], name: str, number: int = 1) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line
        number += 1


def _encoding(path: Path, note: Note) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) / 8:  # UTF-16 with no mark: every ASCII character has a zero byte
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"

    line, is_utf8 = _first_invalid_utf8(path)
    if line is None:
        return "utf-8-sig"
    if is_utf8:  # as Windows-1252, its other accents would be garbled
        raise ConfigError(f"{path}, line {line}: a byte that is not UTF-8, in a file that is UTF-8 elsewhere.")
    note(f"{path} is not UTF-8 (line {line}), and was read as Windows-1252.")
    return "cp1252"


def _first_invalid_utf8(path: Path) -> tuple[int | None, bool]:
    """The first line that is not UTF-8, if there is one, and whether other lines have UTF-8 beyond ASCII."""
    invalid, beyond_ascii, before = None, False, 0
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            chunk += (rest := file.readline(4 * MAX_ROW_CHARACTERS))
            if len(rest) == 4 * MAX_ROW_CHARACTERS:  # one very long line: judge by what came so far, and end early
                chunk = chunk[: len(chunk.rstrip(bytes(range(0x80, 0x100))))]
            for number, line in enumerate([] if chunk.isascii() else chunk.split(b"\n"), before + 1):
                try:
                    beyond_ascii |= not line.decode().isascii()
                except UnicodeDecodeError:
                    invalid = invalid or number
            if len(rest) == 4 * MAX_ROW_CHARACTERS:
                break
            before += chunk.count(b"\n")
    return invalid, beyond_ascii
