"""The size at which a model sees an image, and so the tokens that it takes."""

import math
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from deltafin_pipe.compute.layers.config import Size
from deltafin_pipe.compute.layers.tower import Tower
from deltafin_pipe.util.errors import ModelError
from deltafin_pipe.util.textfiles import read_json_object


class _Published(msgspec.Struct):
    """K3's values stand in where the file is absent, as in a Deltafin installation."""

    in_patch_limit: Size = 65536
    patch_limit_on_one_side: Size = 512
    image_mean: list[float] = msgspec.field(default_factory=lambda: [0.5] * 3)
    image_std: list[float] = msgspec.field(default_factory=lambda: [0.5] * 3)


class Sizing(NamedTuple):
    patch: int  # a patch's side, in pixels
    side: int  # a token's side, in pixels
    most_patches: int
    most_on_one_side: int  # of patches

    def tokens(self, width: int, height: int) -> int:
        """The tokens of an image whose size `fit` chose."""
        return -(-width // self.side) * -(-height // self.side)

    def fit(self, width: int, height: int, most_tokens: int | None = None) -> tuple[int, int]:
        """The model's own choice of size, or the largest below it that keeps to `most_tokens`."""
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        long, longest = max(width, height), self.most_on_one_side * self.patch
        scale = min(1, math.sqrt(self.most_patches / patches), longest / long)
        size = max(1, int(width * scale)), max(1, int(height * scale))
        if most_tokens is None or self.tokens(*size) <= most_tokens:
            return size

        def scaled(length: int) -> tuple[int, int]:
            return max(1, width * length // long), max(1, height * length // long)

        lengths = range(1, max(size) + 1)
        return scaled(bisect_right(lengths, most_tokens, key=lambda n: self.tokens(*scaled(n))))


def read_sizing(folder: Path, tower: Tower) -> Sizing:
    """`folder` holds a checkpoint's small files."""
    path = folder / "preprocessor_config.json"
    given: Any = read_json_object(path).get("media_proc_cfg", {}) if path.exists() else {}
    try:
        limits = msgspec.convert(given, _Published)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} is not valid ({error}): download it again") from None
    if {*limits.image_mean, *limits.image_std} != {0.5}:
        raise ModelError(f"{path} scales colours in another way than K3: use the published file")
    return Sizing(tower.patch, tower.side, limits.in_patch_limit, limits.patch_limit_on_one_side)
