"""Reading an image from a row's path, URL or bytes."""

import base64
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rlkit.core.images import Image
from rlkit.data.columns import ReadOptions
from rlkit.data.readers.rows import RowError, Rows, embedded

COLUMNS = ("image", "images")
MAX_BYTES = 256 << 20
FETCH_SECONDS = 60
_FIELDS = ("bytes", "image", "image_url", "url", "path")  # of `datasets`, verl, and a message's parts

ImageSource = bytes | str


def sources_in(value: Any) -> list[ImageSource]:
    """The paths, URLs or bytes in a cell, or in a message's part."""
    value = embedded(value)
    if isinstance(value, list):
        return [source for item in value for source in sources_in(item)]
    if isinstance(value, dict) and (value.keys() & {*_FIELDS} or value.get("type") == "image"):
        return sources_in(next(filter(None, map(value.get, _FIELDS)), None))
    if not value or value != value:  # pandas writes a gap as NaN
        return []
    if isinstance(value, ImageSource):
        return [value]
    raise RowError(f"{value!r:.60} is not an image's path or bytes. To ignore the column, set task.image_key=false.")


def is_local(source: ImageSource) -> bool:
    return isinstance(source, bytes) or not source.lower().startswith(("http://", "https://"))


def checked(source: ImageSource, rows: Rows, keys: ReadOptions) -> Image:
    if not (is_local(source) or keys.fetch_image_urls):
        raise RowError(f"{_name(source)} is a URL. Download it, or allow that with task.fetch_image_urls=true.")
    image = read(source, rows.folder, rows.image_folders) if is_local(source) else Image(_fetched(str(source)))
    if problem := image.problem(keys.max_image_pixels):
        raise RowError(f"{_name(source)} {problem}.")
    return image


def read(source: ImageSource, folder: Path, within: tuple[Path, ...] | None = None) -> Image:
    """A relative path starts from the data's folder. With `within`, a path must lead into one of those folders."""
    if isinstance(source, bytes):
        return Image(source)
    try:
        if source.startswith("data:"):
            return Image(base64.b64decode(source.partition(",")[2]))
        path = folder / Path(unquote(source[7:]) if source.startswith("file://") else source).expanduser()
        if within is not None and not any(path.parent.resolve().is_relative_to(own.resolve()) for own in within):
            raise RowError(
                f"{_name(source)} is a path on this machine, which a data set from the hub may not read. "
                "If you trust the data set, download it and name its folder."
            )
        if not path.is_file():
            raise RowError(f"{_name(source)} is missing: there is no file {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(source)
        return Image(path.read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        raise RowError(f"{_name(source)} cannot be read: {error!s:.200}") from None


def _fetched(url: str) -> bytes:
    import httpx

    data, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as response:
            if not response.is_success:
                raise RowError(f"{_name(url)} cannot be fetched: the server answered {response.status_code}.")
            for part in response.iter_bytes():
                data += part
                if len(data) > MAX_BYTES:
                    raise _too_large(url)
                if time.monotonic() > deadline:
                    raise RowError(f"{_name(url)} did not arrive within {FETCH_SECONDS} s.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise RowError(f"{_name(url)} cannot be fetched: {error}") from None
    return bytes(data)


def _too_large(source: ImageSource) -> RowError:
    return RowError(f"{_name(source)} is larger than the limit of {MAX_BYTES >> 20} MiB.")


def _name(source: ImageSource) -> str:
    return "its image" if isinstance(source, bytes) or source.startswith("data:") else f"the image {source!r:.200}"
