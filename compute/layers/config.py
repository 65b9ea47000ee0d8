"""Reading a model's config.json."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from deltafin_pipe.readers.util.errors import ModelError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]  # so neither NaN nor infinite
_Args = TypeVar("_Args")


def parse_args(config: Any, kind: type[_Args]) -> _Args:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"config.json is not supported ({error}): use the model's published config"
        ) from None


def require(config: Mapping[str, Any], **values: Any) -> None:
    """Refuse switches that the family's code does not implement."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise ModelError(
                f"config.json sets {key} to {config[key]!r}, but only {value!r} is supported: "
                "use the model's published config"
            )
