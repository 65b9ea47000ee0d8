"""The kernels that move values between the host and a CUDA card: `transfer.h` and `relay.h`."""

from collections.abc import Sequence

import mlx.core as mx

from deltafin_pipe.compute.backends.mlx.kernels.launch import TYPES, launch

ONE_BLOCK = 1 << 15  # values that `store` writes with a single block
_ALLOCATE, _LOAD, _STORE, _WAIT = 1, 2, 3, 4
_DONE = {"done": ((1,), mx.uint8)}


def split_address(address: int) -> dict[str, int]:
    """Scalars are signed, and have 32 bits."""
    return {"low": (address + 2**31) % 2**32 - 2**31, "high": address >> 32}


def allocate(shape: tuple[int, int], address: int, stream: mx.Stream) -> mx.array:
    """Bytes on the card, not initialised. Evaluating them writes their address to `address`."""
    outputs = {"out": (shape, mx.uint8)}
    return launch(
        "transfer", {}, outputs, split_address(address), (1, 1), 1, stream, DOES=_ALLOCATE
    )[0]


def load(address: int, count: int, after: mx.array, reached: int = 0) -> mx.array:
    """32-bit words from pinned host memory, read when `after` has been computed.

    With `reached`, it is also a `wait` on that address, for the mark that follows the words.
    """
    outputs, scalars = {"out": ((count,), mx.uint32)}, split_address(address) | {"count": count}
    scalars |= {f"reached_{half}": word for half, word in split_address(reached).items()}
    groups = (-(-count // 128), 1)
    return launch("transfer", {"after": after}, outputs, scalars, groups, 128, DOES=_LOAD)[0]


def store(address: int, arrays: Sequence[mx.array], mark: int) -> mx.array:
    """Evaluating the result writes one or two arrays to pinned host memory."""
    a, b = arrays[0], arrays[-1]
    counts = {"a_count": a.size, "b_count": b.size * (len(arrays) - 1)}
    scalars = split_address(address) | counts | {"mark": mark}
    groups = (max(1, -(-sum(counts.values()) // ONE_BLOCK)), 1)
    return launch("transfer", {"a": a, "b": b}, _DONE, scalars, groups, 1024, DOES=_STORE)[0]


def wait(address: int, mark: int) -> mx.array:
    """Kernels launched after this one start when the word at `address` has reached `mark`."""
    scalars = split_address(address) | {"mark": mark}
    return launch("transfer", {}, _DONE, scalars, (1, 1), 1, DOES=_WAIT)[0]


def relay(
    address: int,
    capacity: int,
    ticket: mx.array,
    x: mx.array,
    shape: tuple[int, int],
    dtype: mx.Dtype,
    by_job: bool,
) -> mx.array:
    """`CpuRelay.multiply`, through the mailbox at `address`."""
    rows, width = shape
    scalars = split_address(address) | {"capacity": capacity, "tokens": 1 if by_job else rows}
    scalars |= {"inputs": x.size, "outputs": rows * width, "width": width}
    arrays = {"ticket": ticket, "x": x}, {"out": (shape, dtype)}
    return launch("relay", *arrays, scalars, (1, 1), 1024, SOME=int(by_job), OUT=TYPES[dtype])[0]
