"""Reading an image: its limits are checked from its header, and only then is it decoded."""

import base64
import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from deltafin_pipe.images import ImageError
from deltafin_pipe.util.home import user_path
from deltafin_pipe.util.units import format_size

MOST_BYTES = 32_000_000
MOST_PIXELS = 67_000_000  # a phone's 64-megapixel photo fits, and takes 0.5 GB to turn upright
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FORMAT_NAMES = "PNG, JPEG, WebP or GIF"
_DECODING = threading.Lock()  # so that many requests at once hold only one full-size image

Source = bytes | Image.Image
"""A file's bytes, or an image that the caller has opened."""


def load(given: object) -> Source:
    """A string must be a data: URL. Only a `Path` is opened, so no request can name a file."""
    if isinstance(given, os.PathLike):
        return _read_file(given)
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    return given if isinstance(given, Image.Image) else _from_data_url(str(given))


def as_data_url(path: os.PathLike[str]) -> str:
    measure(data := _read_file(path))
    return f"data:{Image.MIME[str(_open(data).format)]};base64,{base64.b64encode(data).decode()}"


def _from_data_url(url: str) -> bytes:
    kind, _, data = url.partition(",")
    if not (kind.lower().startswith("data:") and kind.lower().endswith(";base64")):
        raise ImageError("is not a base64 data: URL, and nothing is fetched: send the image itself")
    if len(data) > 2 * MOST_BYTES:  # too large even if it has many line breaks
        raise _too_many_bytes()
    try:
        return base64.b64decode(data.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise ImageError("is not valid base64: encode it again") from None


def _read_file(path: str | os.PathLike[str]) -> bytes:
    """Reads at most one byte past the limit, which is enough for `measure` to refuse the file."""
    try:
        with open(user_path(path), "rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror}): check its path") from None


def measure(source: Source) -> tuple[int, int]:
    """The image's two sides, in either order, without decoding it."""
    with _readable():
        width, height = _open(source).size
    if width * height > MOST_PIXELS:
        raise _too_many_pixels()
    if not width * height:
        raise ImageError("has no pixels: give another")
    return width, height


@contextmanager
def decoded(source: Source) -> Iterator[Image.Image]:
    """The first frame of a measured image, upright, in RGB or, if it has transparency, RGBA."""
    with _DECODING:
        with _readable():
            image = _open(source)
            image.load()
            if _is_turned(image):  # `exif_transpose` would copy an upright image
                image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):
                image = _to_8_bits(image)
            if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
                image = image.convert(mode)
        yield image


def _is_turned(image: Image.Image) -> bool:
    try:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except (SyntaxError, struct.error):  # damaged tags do not spoil the pixels
        return False


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255, which leaves nearly all of it white."""
    values = np.asarray(grey)
    image = Image.fromarray((values >> 8).astype(np.uint8))
    if (clear := grey.info.get("transparency")) is not None:
        image.putalpha(Image.fromarray(values != clear))
    return image


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"cannot be decoded ({error!s}): save it again") from None


def _open(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if len(source) > MOST_BYTES:
        raise _too_many_bytes()
    try:
        # Pillow warns of sizes that are refused here anyway.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(io.BytesIO(source), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ImageError(
            f"{_describe(source)}, and cannot be read: save it as {_FORMAT_NAMES}"
        ) from None


def _describe(data: bytes) -> str:
    import puremagic

    try:
        known = [match for match in puremagic.magic_string(data) if match.mime_type]
    except (puremagic.PureError, ValueError):
        known = []
    if not known:
        return "is in an unknown format" if data else "is empty"
    return f"looks like {known[0].extension.lstrip('.').upper()}"


def _too_many_pixels() -> ImageError:
    return ImageError(f"has more than {MOST_PIXELS:,} pixels: scale it down")


def _too_many_bytes() -> ImageError:
    return ImageError(
        f"is larger than {format_size(MOST_BYTES)}: scale it down, or save it as JPEG"
    )
