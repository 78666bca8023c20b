"""Finding a source's rows: in a file, a folder, a glob, or a data set that `datasets` reads."""

import glob
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from rlkit.config import passed
from rlkit.core.errors import ConfigError, suggest
from rlkit.core.hub import Unavailable, hub_problem, is_hub_name
from rlkit.data.columns import ReadOptions
from rlkit.data.readers.csv_rows import csv_rows
from rlkit.data.readers.json_rows import json_rows
from rlkit.data.readers.memory_rows import memory_rows
from rlkit.data.readers.rows import Note, Numbered, Rows
from rlkit.data.readers.sheet_rows import workbook_rows

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx")
EVAL_SPLITS = ("test", "validation", "val", "valid", "dev", "eval")
BATCH_ROWS = 1024


def exists(source: str) -> bool:
    """As far as can be told without the network."""
    return passed.is_passed(source) or bool(_matches(source)) or is_hub_name(source)


def source_rows(source: str, keys: ReadOptions, note: Note) -> Iterator[Rows]:
    if passed.is_passed(source):
        yield memory_rows(passed.find(source, "data"), source.removeprefix(passed.PREFIX))
        return
    paths = _matches(source)
    if not paths and not is_hub_name(source):
        raise ConfigError(f"there is no file {source} (looked from {Path.cwd()}).")
    if not paths or (len(paths) == 1 and _is_data_set(paths[0])):
        yield _data_set_rows(source, paths[0] if paths else None, keys.splits, keys.subset, note)
        return
    for path in paths:
        for file in _folder_files(path, keys.splits, note) if path.is_dir() else [path]:
            yield from _guarded(_file_rows(file, keys, note, in_folder=path.is_dir()), file, keys.encoding)


def _file_rows(path: Path, keys: ReadOptions, note: Note, *, in_folder: bool) -> Iterator[Rows]:
    """It yields once, so that the file stays open while its rows are read."""
    kind = _format(path, keys.encoding)
    is_text = kind in ("json", "csv")
    name, delimiter = str(path), ""
    with _open_text(path, keys.encoding) if is_text else _open_bytes(path) as file:
        if kind == "json":
            numbered = json_rows(file, name)
        elif kind == "csv":
            numbered, delimiter = csv_rows(file, name, keys, note)
        elif kind == "parquet":
            numbered = _parquet_rows(file, name)
        else:
            numbered, name = workbook_rows(file, name, keys, note, optional=in_folder)
        unit = "line" if is_text else "row"
        numbered = _guarded(numbered, path, keys.encoding)
        yield Rows(name, unit, numbered, path.absolute().parent, semicolons=delimiter == ";", arrow=kind == "parquet")


def _matches(source: str) -> list[Path]:
    if (path := Path(source).expanduser()).exists():
        return [path] if source else []
    return [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207


def _folder_files(folder: Path, wanted: tuple[str, ...], note: Note) -> list[Path]:
    def is_data(file: Path) -> bool:
        hidden = any(part.startswith((".", "_", "~$")) for part in file.relative_to(folder).parts)
        return file.is_file() and not hidden and file.name.lower().removesuffix(".gz").endswith(SUFFIXES)

    files = sorted(filter(is_data, folder.rglob("*")))
    exported = {file.with_suffix(".xlsx") for file in files if file.suffix != ".xlsx"}
    files = [file for file in files if file not in exported]  # a workbook beside its own CSV would count twice
    if not files:
        raise ConfigError(f"the folder {folder} holds no {', '.join(SUFFIXES)} file.")
    words = {file: re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()) for file in files}
    splits = {file: {word.removesuffix("ing") for word in own} for file, own in words.items()}
    # A folder of train.jsonl and test.jsonl must not be trained on whole, nor evaluated on its training file.
    named = (own for split in wanted if (own := [file for file in files if split in splits[file]]))
    unnamed = [file for file in files if not splits[file] & {"train", *EVAL_SPLITS}]
    chosen = next(named, unnamed or (files if len(files) == 1 else []))
    if not chosen:
        raise ConfigError(f"the folder {folder} has files of other splits, and none of '{wanted[0]}'. Name the files.")
    if others := [file.name for file in files if file not in chosen]:
        note(f"{folder}: {', '.join(others[:5])} was not read for the split '{wanted[0]}'. Use a glob to read all.")
    return chosen


def _format(path: Path, encoding: str | None) -> str:
    with _open_bytes(path) as file:
        head = file.read(4)
    name = path.name.lower().removesuffix(".gz")
    if head == b"PAR1" or name.endswith(".parquet"):
        return "parquet"
    if head == b"\xd0\xcf\x11\xe0":
        raise ConfigError(f"{path} is an old Excel file, or has a password. Save it as .xlsx without one.")
    if head == b"PK\x03\x04" or name.endswith(".xlsx"):
        return "workbook"
    if name.endswith(SUFFIXES):
        return "csv" if name.endswith((".csv", ".tsv")) else "json"
    with _open_text(path, encoding) as file:
        return "json" if file.read(4096).lstrip().startswith(("{", "[")) else "csv"


def _open_bytes(path: Path) -> Any:
    """Gzip is recognised by content, since a download is often unpacked and keeps its name."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _open_text(path: Path, encoding: str | None) -> IO[str]:
    """Unicode, unless the user has named another encoding. Every kind of line end reads as a newline."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ConfigError(f"task.encoding: there is no encoding '{encoding}'. Use a name such as cp1252.") from None
    file = _open_bytes(path)
    unicode = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding if encoding and unicode == "utf-8" else unicode)


def _parquet_rows(file: Any, name: str) -> Numbered:
    import pyarrow
    import pyarrow.parquet

    with tempfile.TemporaryFile() as unpacked:
        if isinstance(file, gzip.GzipFile):  # Parquet is read from its end, and gzip cannot seek
            shutil.copyfileobj(file, unpacked)
            file = unpacked
        try:
            # With a buffer, a column is read page by page, however large its row group is.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from _numbered(table.iter_batches(_batch_rows(table.schema_arrow.names), use_threads=False))
        except pyarrow.ArrowException as error:
            raise ConfigError(f"{name} cannot be read as Parquet: {error}") from None


def _batch_rows(columns: list[str]) -> int:
    return 16 if any("image" in name.lower() for name in columns) else BATCH_ROWS


def _numbered(batches: Any) -> Numbered:
    return enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _guarded(items: Iterator[Any], path: Path, encoding: str | None) -> Iterator[Any]:
    """The same items, with any failure to read the file as a `ConfigError`."""
    try:
        yield from items
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 5]
        raise ConfigError(
            f"{path} is not {encoding or 'Unicode'} text: it has the bytes {near!r}. Save it as UTF-8, or name its "
            "encoding with task.encoding, such as cp1252 (Western European), cp1251, gbk, big5, cp932 or cp949."
        ) from None
    except (OSError, EOFError, zlib.error, UnicodeError, BadZipFile, ParseError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _is_data_set(path: Path) -> bool:
    """Whether `datasets` saved this folder, or its card says which files make up the splits."""
    card = path / "README.md"
    return _is_saved(path) or (card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)))


def _is_saved(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def _data_set_rows(source: str, folder: Path | None, wanted: tuple[str, ...], subset: str | None, note: Note) -> Rows:
    image_folders = None if folder else _download_folders(source)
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
            split = next(iter(loaded))
            note(f"{source} has no split '{wanted[0]}', so its only one was read: '{split}'.")
        source, loaded = f"{source} [{split}]", loaded[split]
    batches = loaded.with_format("arrow").iter(_batch_rows(loaded.column_names))
    start = (folder or Path()).absolute()
    return Rows(source, "row", _numbered(batches), start, arrow=True, image_folders=image_folders)


def _download_folders(name: str) -> tuple[Path, ...]:
    """Where `datasets` puts the files of a data set from the hub, whose rows then hold their paths."""
    import datasets
    from huggingface_hub import constants

    own = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    return own, Path(datasets.config.DOWNLOADED_DATASETS_PATH)
