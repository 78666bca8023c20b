"""Finding a source's rows: in a file, a folder, a glob, or a data set that `datasets` reads."""

import glob
import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError, suggest
from rlkit.core.hub import Unavailable, hub_problem, is_hub_name
from rlkit.tasks.data.csv_rows import csv_rows
from rlkit.tasks.data.json_rows import json_rows
from rlkit.tasks.data.layout import Keys
from rlkit.tasks.data.rows import Note, Row, Rows
from rlkit.tasks.data.text import open_bytes, open_text

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
EVAL_SPLITS = ("test", "validation", "val", "valid", "dev", "eval")
BATCH_ROWS = 1024


def exists(source: str) -> bool:
    """As far as can be told without the network."""
    return bool(_matches(source)) or is_hub_name(source)


def source_rows(source: str, wanted: list[str], subset: str | None, keys: Keys, note: Note) -> Iterator[Rows]:
    """`wanted` lists splits in order of preference. It matters where a folder or data set has several."""
    paths = _matches(source)
    if not paths and not is_hub_name(source):
        raise ConfigError(f"there is no file {source} (looked from {Path.cwd()}).")
    if not paths or (len(paths) == 1 and _is_data_set(paths[0])):
        yield _data_set_rows(source, paths[0] if paths else None, wanted, subset, note)
        return
    for path in paths:
        for file in _folder_files(path, wanted, note) if path.is_dir() else [path]:
            is_parquet = _format(file) == "parquet"
            yield Rows(str(file), "row" if is_parquet else "line", _file_rows(file, keys, note), file.absolute().parent)


def _matches(source: str) -> list[Path]:
    if (path := Path(source).expanduser()).exists():
        return [path] if source else []
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207


def _folder_files(folder: Path, wanted: list[str], note: Note) -> list[Path]:
    def is_data(file: Path) -> bool:
        hidden = any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
        return file.is_file() and not hidden and file.name.lower().removesuffix(".gz").endswith(SUFFIXES)

    files = sorted(filter(is_data, folder.rglob("*")))
    if not files:
        raise ConfigError(f"the folder {folder} holds no {', '.join(SUFFIXES)} file.")
    splits = {file: _splits_in(file.relative_to(folder)) for file in files}
    # A folder of train.jsonl and test.jsonl must not be trained on whole, nor evaluated on its training file.
    named = (own for split in wanted if (own := [file for file in files if split in splits[file]]))
    unnamed = [file for file in files if not splits[file] & {"train", *EVAL_SPLITS}]
    chosen = next(named, unnamed or (files if len(files) == 1 else []))
    if not chosen:
        raise ConfigError(f"the folder {folder} has files of other splits, and none of '{wanted[0]}'. Name the files.")
    if others := [file.name for file in files if file not in chosen]:
        note(f"{folder}: {', '.join(others[:5])} was not read as part of the split '{wanted[0]}'. A glob reads all.")
    return chosen


def _splits_in(file: Path) -> set[str]:
    return {word.removesuffix("ing") for word in re.split(r"[^a-z]+", str(file).lower())}


def _format(path: Path) -> str:
    with _read_errors(path), open_bytes(path) as file:
        head = file.read(4)
    name = path.name.lower().removesuffix(".gz")
    if head == b"PAR1" or name.endswith(".parquet"):
        return "parquet"
    if head == b"PK\x03\x04":
        raise ConfigError(f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
    return "csv" if name.endswith((".csv", ".tsv")) else "json" if name.endswith(SUFFIXES) else "unknown"


def _file_rows(path: Path, keys: Keys, note: Note) -> Iterator[tuple[int, Row]]:
    kind = _format(path)
    with _read_errors(path):
        if kind == "parquet":
            yield from _parquet_rows(path)
            return
        with open_text(path, note) as file:
            if kind == "unknown":
                kind = "json" if file.read(4096).lstrip().startswith(("{", "[")) else "csv"
                file.seek(0)
            yield from json_rows(file, str(path)) if kind == "json" else csv_rows(file, str(path), keys.roles_in, note)


def _parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as file, tempfile.TemporaryFile() as unpacked:
        if isinstance(file, gzip.GzipFile):  # Parquet is read from its end, and gzip cannot seek
            shutil.copyfileobj(file, unpacked)
        try:
            seekable = unpacked if isinstance(file, gzip.GzipFile) else file
            # With a buffer, a column is read page by page, however large its row group is.
            table = pyarrow.parquet.ParquetFile(seekable, buffer_size=1 << 20, pre_buffer=False)
            yield from _numbered(table.iter_batches(_batch_rows(table.schema_arrow.names), use_threads=False))
        except pyarrow.ArrowException as error:
            raise ConfigError(f"{path} cannot be read as Parquet: {error}") from None


def _batch_rows(columns: list[str]) -> int:
    return 16 if any("image" in name.lower() for name in columns) else BATCH_ROWS


def _numbered(batches: Any) -> Iterator[tuple[int, Row]]:
    return zip(count(1), (row for batch in batches for row in batch.to_pylist()), strict=False)


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text in any encoding that rlkit reads ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _is_data_set(path: Path) -> bool:
    """Whether `datasets` saved this folder, or its card says which files make up the splits."""
    card = path / "README.md"
    return _is_saved(path) or (card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)))


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def _data_set_rows(source: str, folder: Path | None, wanted: list[str], subset: str | None, note: Note) -> Rows:
    problem = None if folder else hub_problem(source, ".gitattributes", "dataset")
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each load, of a local folder too, to a server
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or problem is not None  # then only its cache is tried
    try:
        saved = folder and _is_saved(folder)
        loaded = datasets.load_from_disk(str(folder)) if saved else datasets.load_dataset(str(folder or source), subset)
    except Exception as error:  # `datasets` raises its own, its builders' and its HTTP client's
        if problem:
            raise Unavailable(f"cannot fetch the data set {source}: {problem}. Give a local file instead.") from None
        raise ConfigError(f"`datasets` cannot load {source}: {error}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    if isinstance(loaded, dict):
        split = next((name for name in wanted if name in loaded), None)
        if split is None and len(loaded) > 1:
            raise ConfigError(f"{source} has no split '{wanted[0]}'. {suggest(wanted[0], loaded)} Set it with `split`.")
        if split is None:
            note(f"{source} has no split '{wanted[0]}', so its only one was read: '{(split := next(iter(loaded)))}'.")
        source, loaded = f"{source} [{split}]", loaded[split]
    batches = loaded.with_format("arrow").iter(_batch_rows(loaded.column_names))
    return Rows(source, "row", _numbered(batches), (folder or Path()).absolute())
