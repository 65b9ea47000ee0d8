"""The rules of Metal's and CUDA's memory, on MLX's CPU build, each at its least forgiving."""

import ctypes
import json
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends import choose
from deltafin_pipe.compute.backends.mlx import backend, shared_memory
from deltafin_pipe.compute.backends.mlx.cuda import frames, kernels
from deltafin_pipe.compute.forward import Forward

COUNTS = Counter()
DUE = []  # what a card does before the kernels that are waited for next
ALLOCATED = {}  # by address
EVALUATE = mx.eval


def install(kind, log, card=None, hasty=False):
    mx.set_default_device(mx.cpu)
    wraps = _alias_host_memory() if kind == "metal" else []
    _defer_work(wraps)
    if kind == "metal" and hasty:
        shared_memory.AliasedSlots.settle = lambda self, keep: None
    if kind == "cuda":
        choose._mlx_device = lambda: ("cuda", card)
        backend.open_handover = lambda ring: frames.Frames(ring, HostCard())
        kernels.mxfp4_products = mxfp4_products
        if hasty == "release":
            frames.Frames.settle = lambda self, keep: None
        elif hasty:
            HostCard.after_copies = lambda self: None
    finish = Forward.finish

    def finish_and_log(self):
        logits = finish(self)
        with Path(log).open("a") as file:
            print(json.dumps(COUNTS), file=file)
        return logits

    Forward.finish = finish_and_log


def _alias_host_memory():
    """`asarray` shares memory: an evaluation sees the bytes that are there when it runs."""
    wraps, real = [], mx.asarray

    def asarray(source, dtype=None, *, copy=None):
        if copy is not False:
            return real(source, dtype, copy=copy)
        COUNTS["wraps"] += 1
        wrap = mx.array(np.full_like(source, 0xFF))
        wraps.append((np.asarray(wrap), source))
        return wrap

    mx.asarray = asarray
    return wraps


def _defer_work(wraps):
    """Work that is only started does not run until something waits for it."""
    real = mx.eval

    def evaluate(*arrays):
        COUNTS["waits"] += 1
        for wrap, source in wraps:
            wrap[:] = source
        while DUE:
            DUE.pop(0)()
        real(*arrays)

    mx.eval = evaluate
    mx.async_eval = lambda *arrays: COUNTS.update(["starts"])


class HostDriver:
    """A copy spoils its target at once, and reads its source only when it is waited for."""

    def __init__(self):
        self._copies, self._ended = [], 0

    def pin(self, address, size):
        COUNTS["pins"] += 1
        return True

    def unpin(self, address):
        pass

    def copy(self, target, source, size):
        COUNTS["bytes_copied"] += size
        ctypes.memset(target, 0x11, size)
        self._copies.append((target, source, size))

    def mark(self):
        return len(self._copies)

    def wait(self, mark):
        for copy in self._copies[self._ended : mark]:
            ctypes.memmove(*copy)
        self._ended = max(self._ended, mark)


class HostCard:
    def __init__(self):
        self.driver = HostDriver()

    def allocate(self, shapes):
        arrays = [mx.array(np.zeros(shape, np.uint8)) for shape in shapes]
        placed = [(array, np.asarray(array).ctypes.data) for array in arrays]
        ALLOCATED.update({address: array for array, address in placed})
        return placed

    def after_copies(self):
        mark = self.driver.mark()
        DUE.append(lambda: self.driver.wait(mark))

    def upload(self, values):
        return mx.array(values)

    def download(self, arrays, others):
        mx.eval(*arrays, *others)
        return [np.array(array) for array in arrays]


def mxfp4_products(jobs, x, rows):
    """The kernel of that name, as lazy views of whatever lies at the jobs' addresses."""
    cols, products = x.shape[1], []
    EVALUATE(jobs)
    for codes, scales, row, _ in np.array(jobs).view(np.uint64).tolist():
        planes = _at(codes, rows * cols // 2).view(mx.uint32), _at(scales, rows * cols // 32)
        planes = [plane.reshape(rows, -1) for plane in planes]
        products.append(mx.quantized_matmul(x[row : row + 1], *planes, mode="mxfp4"))
    return mx.concatenate(products)


def _at(address, size):
    start = max(start for start in ALLOCATED if start <= address)
    return ALLOCATED[start].reshape(-1)[address - start : address - start + size]
