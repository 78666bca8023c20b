"""Images, and their places among a context's tokens."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

MARKER = "<image>"  # where an image goes in a message
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs
MAX_PIXELS = 50_000_000
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF


@dataclass(frozen=True)
class Image:
    """An image, as the bytes of its file."""

    data: bytes = field(repr=False)

    @classmethod
    def of(cls, source: Any) -> "Image":
        """From a path, bytes or a Pillow image."""
        if isinstance(source, cls):
            return source
        if isinstance(source, bytes | str | PathLike):
            return cls(source if isinstance(source, bytes) else Path(source).read_bytes())
        _as_seen(source).save(file := io.BytesIO(), "PNG")
        return cls(file.getvalue())

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.data)

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height, once it is upright."""
        file = self._file()  # Pillow turns a TIFF by itself
        return file.size[::-1] if file.format != "TIFF" and file.getexif().get(_ORIENTATION) in _SIDEWAYS else file.size

    def open(self) -> Any:
        """As a person sees it: an upright RGB Pillow image, white where the file is transparent."""
        return _as_seen(self._file())

    def thumbnail(self, edge: int) -> Any:
        (image := self.open()).thumbnail((edge, edge))
        return image

    def problem(self, max_pixels: int) -> str | None:
        """Its size is read from its header, before anything is decoded."""
        from PIL.Image import DecompressionBombError, UnidentifiedImageError

        try:
            if (file := self._file()).width * file.height > max_pixels:
                return f"has {file.width} x {file.height} pixels, and task.max_image_pixels is {max_pixels:,}"
            file.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            file.load()
            file.getexif()
        except DecompressionBombError:
            return "has more pixels than Pillow will open, whatever task.max_image_pixels is"
        except UnidentifiedImageError:
            return f"is not an image in any of the formats {', '.join(FORMATS)}"
        except Exception as error:  # a damaged file fails in whatever way its decoder does
            return f"is damaged ({error})"
        return None

    def _file(self) -> Any:
        import PIL.Image

        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            return PIL.Image.open(io.BytesIO(self.data), formats=FORMATS)


@dataclass(frozen=True)
class ImageSpan:
    """tokens[start:stop] stand for the image: its placeholders, and whatever the model puts between them."""

    image: Image
    start: int
    stop: int

    def moved(self, by: int) -> "ImageSpan":
        return replace(self, start=self.start + by, stop=self.stop + by)


Images = tuple[ImageSpan, ...]


def keyed(tokens: NDArray[np.int32], images: Images, numbers: Mapping[str, int] | None = None) -> NDArray[np.int32]:
    """Tokens to compare contexts by, in which different images differ: by their `numbers`, or else by their digests."""
    keys = tokens.copy() if images else tokens
    for span in images:
        digest, own = span.image.digest, keys[span.start : span.stop]
        words = [numbers[digest]] if numbers else np.frombuffer(bytes.fromhex(digest), "<u4") >> 1
        own[:] = -1 - np.resize(words, len(own)).astype(np.int64)
    return keys


def collapsed(tokens: Sequence[int], images: Images, placeholder: int) -> list[int]:
    """With one placeholder for each image."""
    found = list(tokens)
    for span in reversed(images):
        found[span.start : span.stop] = [placeholder]
    return found


def _as_seen(image: Any) -> Any:
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip them at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0)
        ranges = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = PIL.Image.fromarray((values.clip(0) * 255 / white).round().astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    (image := image.convert("RGB")).info.clear()
    return image
