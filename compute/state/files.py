"""The two kinds of file in a state folder. Later releases must go on reading format 1.

Both are safetensors, whose metadata has `format`, `identity` (which ends its folder's name) and
`checksum`. A state has the tensors `tokens`, `growing/NAME`, `fixed/NAME` and perhaps `logits`. An
unfinished answer has one tensor, `answer`, which holds JSON.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xxhash import xxh3_64

from deltafin_pipe.compute.messages import ChosenToken
from deltafin_pipe.compute.state.snapshot import HostArray, Label, Snapshot
from deltafin_pipe.util.durable import replacing

FORMAT = "1"


class DamagedError(Exception):
    pass


class OtherFormatError(Exception):
    pass


class SavedAnswer(msgspec.Struct):
    """What a request has generated so far."""

    seed: int | None
    choices: list[ChosenToken]


def is_ours(path: Path) -> bool:
    """Whether the file's header names the folder that it is in. The rest may be damaged."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with open(path, "rb") as file:
                return f'"identity":"{_identity(path)}"' in file.read(512).decode("latin-1")
    return False


def write_state(path: Path, snapshot: Snapshot) -> None:
    tensors: dict[str, HostArray] = {"tokens": snapshot.tokens}
    tensors |= {f"growing/{name}": rows for name, rows in snapshot.growing.items()}
    tensors |= {f"fixed/{name}": values for name, values in snapshot.fixed.items()}
    if snapshot.logits is not None:
        tensors["logits"] = snapshot.logits
    _write(path, tensors)


def read_label(path: Path) -> Label:
    """Read a state's label without reading its arrays or verifying its checksum."""
    with _opened(path) as file:
        names = file.keys()
        rewindable = not any(name.startswith("fixed/") for name in names)
        return Label(file.get_tensor("tokens").ravel(), rewindable, "logits" in names)


def read_state(path: Path) -> Snapshot:
    tensors = _read(path)
    growing, fixed = (
        {name.removeprefix(kind): t for name, t in tensors.items() if name.startswith(kind)}
        for kind in ("growing/", "fixed/")
    )
    return Snapshot(tensors["tokens"], growing, fixed, tensors.get("logits"))


def write_answer(path: Path, answer: SavedAnswer) -> None:
    _write(path, {"answer": np.frombuffer(msgspec.json.encode(answer), np.uint8)})


def read_answer(path: Path) -> SavedAnswer:
    try:
        return msgspec.json.decode(_read(path)["answer"].tobytes(), type=SavedAnswer)
    except (KeyError, msgspec.DecodeError):
        raise DamagedError("it holds no answer") from None


def _identity(path: Path) -> str:
    return path.parent.name.removeprefix("model-")


def _write(path: Path, tensors: dict[str, HostArray]) -> None:
    metadata = {"format": FORMAT, "identity": _identity(path), "checksum": _checksum(tensors)}
    try:
        with replacing(path, shared=True) as temporary:
            save_file(tensors, temporary, metadata)
            temporary.chmod(0o600)
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _read(path: Path) -> dict[str, HostArray]:
    with _opened(path) as file:
        names, checksum = file.keys(), file.metadata().get("checksum")
        tensors = {name: file.get_tensor(name) for name in names}
    if _checksum(tensors) != checksum:
        raise DamagedError("its checksum is wrong")
    return tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            metadata = file.metadata() or {}
            if metadata.get("format", FORMAT) != FORMAT:
                raise OtherFormatError(metadata["format"])
            if metadata.get("identity") != _identity(path):
                raise DamagedError("it is not of this model and these settings")
            yield file
    except (SafetensorError, TypeError, ValueError) as error:
        raise DamagedError(str(error)) from None


def _checksum(tensors: Mapping[str, HostArray]) -> str:
    digest = xxh3_64()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.str} {list(tensor.shape)}".encode())
        digest.update(tensor.data)
    return digest.hexdigest()
