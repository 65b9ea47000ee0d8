"""A conversation's images: which of them the model sees, and at what size."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from deltafin_pipe.compute.images import PromptImage
from deltafin_pipe.images import ImageError
from deltafin_pipe.images.sizing import Sizing
from deltafin_pipe.text.messages import Message
from deltafin_pipe.text.parts import ImagePart
from deltafin_pipe.util.errors import InputError
from deltafin_pipe.util.logs import log

if TYPE_CHECKING:
    from deltafin_pipe.images.files import Source

MOST_IMAGES = 500
MOST_PIXELS_IN_ALL = 1_000_000_000
LOW_DETAIL_TOKENS = 256


class ProcessedImage(str):
    """A part of a message that the model sees. Its text is the image's own size, as `640x480`."""

    image: PromptImage  # whose `start` the chat format sets


class PromptIds(list[int]):
    """A prompt's ids, with the images for which its placeholders stand."""

    def __init__(self, ids: Iterable[int] = (), images: Iterable[PromptImage] = ()) -> None:
        super().__init__(ids)
        self.images = list(images)


def images_of(ids: object) -> list[PromptImage]:
    if not isinstance(ids, PromptIds):
        return []
    for image in ids.images:
        around = ids[image.start - 1 : image.stop + 1]
        if [len(list(run)) for _, run in groupby(around)] != [1, image.tokens, 1]:
            raise InputError("the prompt's images have been moved: encode its messages again")
    return ids.images


class TooManyImageTokensError(InputError):
    def __init__(self, tokens: int) -> None:
        super().__init__(
            f"the images take {tokens:,} tokens, which is more than the context: lower "
            "--image-tokens, or send fewer"
        )
        self.tokens = tokens


@dataclass(frozen=True)
class TextOnly:
    """For a model that cannot see. Each image is already a note, as `read_parts` explains."""

    remedy: str = "remove it"

    def process(self, messages: Sequence[Message], room: int) -> Sequence[Message]:
        for part in _image_parts(messages):
            if part.is_question:
                raise InputError(
                    f"{_path(part) or f'{part.field}.type'} is an image, which this model cannot "
                    f"read: {self.remedy}"
                )
        return messages


class _Measured(NamedTuple):
    part: ImagePart
    source: "Source"
    most_tokens: int | None
    pixels: int
    tokens: int


@dataclass(frozen=True)
class ImageProcessor:
    sizing: Sizing
    most_tokens: int | None  # for one image
    tower_digest: Callable[[], bytes]

    def process(self, messages: Sequence[Message], room: int) -> Sequence[Message]:
        """The messages with their images decoded, if those take no more than `room` tokens.

        All the limits are checked from the images' headers before any is decoded.
        """
        if not (parts := _image_parts(messages)):
            return messages
        if len(parts) > MOST_IMAGES:
            raise InputError(f"messages has {len(parts):,} images: send {MOST_IMAGES} at most")
        outcomes: dict[str, str] = {}  # by field
        measured = []
        for part in parts:
            with _noting_failure(part, outcomes):
                measured.append(self._measure(part))
        if sum(image.pixels for image in measured) > MOST_PIXELS_IN_ALL:
            raise InputError(
                f"messages has images of more than {MOST_PIXELS_IN_ALL:,} pixels in all: scale "
                "them down, or send fewer"
            )
        if (tokens := sum(image.tokens for image in measured)) > room:
            raise TooManyImageTokensError(tokens)
        for image in measured:
            with _noting_failure(image.part, outcomes):
                outcomes[image.part.field] = self._decode(image)

        def outcome(part: str) -> str:
            return outcomes[part.field] if isinstance(part, ImagePart) else part

        return [replace(m, parts=tuple(map(outcome, m.parts))) for m in messages]

    def _measure(self, part: ImagePart) -> _Measured:
        from deltafin_pipe.images import files

        source = files.load(part.source)
        width, height = files.measure(source)
        limits = self.most_tokens, LOW_DETAIL_TOKENS if part.low_detail else None
        most = min(filter(None, limits), default=None)
        tokens = self.sizing.tokens(*self.sizing.fit(width, height, most))
        return _Measured(part, source, most, width * height, tokens)

    def _decode(self, measured: _Measured) -> ProcessedImage:
        from deltafin_pipe.images import files, pixels

        with files.decoded(measured.source) as image:
            seen = ProcessedImage(f"{image.width}x{image.height}")
            size = self.sizing.fit(*image.size, measured.most_tokens)
            values = pixels.prepare(image, size, self.sizing.side)
        digest = hashlib.sha256(self.tower_digest() + f"{seen} {values.shape}".encode())
        digest.update(values.data)
        width, data = values.shape[1], values.tobytes()
        seen.image = PromptImage(
            0, measured.tokens, width, data, digest.digest(), measured.part.before_question
        )
        return seen


def _image_parts(messages: Iterable[Message]) -> list[ImagePart]:
    return [part for message in messages for part in message.parts if isinstance(part, ImagePart)]


def _path(part: ImagePart) -> str | None:
    return str(part.source) if isinstance(part.source, os.PathLike) else None


@contextmanager
def _noting_failure(part: ImagePart, outcomes: dict[str, str]) -> Iterator[None]:
    """An image that cannot be used is refused or becomes a note, as `read_parts` explains."""
    try:
        yield
    except ImageError as error:
        problem = f"{_path(part) or f'{part.field} is an image that'} {error}"
        from_python = not isinstance(part.source, str)  # a path, bytes or a Pillow image
        if part.is_question or from_python:
            raise InputError(problem) from None
        log.warning(f"{problem}; the model gets a note in its place")
        outcomes[part.field] = f"[Here was an image that {error}.]"
