"""The rules of Metal's and CUDA's memory, on MLX's CPU build, each at its least forgiving."""

import ctypes
import json
import mmap
import sys
import time
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np

from deltafin_pipe.compute.backends import choose
from deltafin_pipe.compute.backends.mlx import backend, device, experts, shared_memory
from deltafin_pipe.compute.backends.mlx.cuda import cpu_experts, frames, transfers
from deltafin_pipe.compute.backends.mlx.kernels import check, jobs, products, steps
from deltafin_pipe.compute.forward import Forward
from deltafin_pipe.readers.tensors import MXFP4

COUNTS = Counter()
DUE = []  # what a card does before the kernels that are waited for next
MEMORY = mx.array(np.zeros(1 << 27, np.uint8))  # the card's, never freed
MEMORY_AT = np.asarray(MEMORY).ctypes.data


def install(
    kind, log, card=None, hasty=False, download_s=0, most_pins=None, bus=None, short_after=None
):
    """With `bus`, the rate that a card finds for its copies, it runs our kernels by emulation."""
    mx.set_default_device(mx.cpu)
    wraps = _alias_host_memory() if kind == "metal" else []
    _defer_work(wraps)
    if kind == "metal":
        import metal_rules

        metal_rules.install()
    if kind == "metal" and hasty:
        shared_memory.AliasedSlots.settle = lambda self, keep: None
    if kind == "cuda":
        choose._mlx_device = lambda: ("cuda", card)
        choose._has_gpu = lambda: True
        HostDriver.most_pins = most_pins
        backend.open_handover = lambda ring: frames.Frames(ring, HostCard())
        HostCard.download_s = download_s
        take = frames._take_copied_early

        def take_and_count(*args):
            COUNTS["early_copies_used"] += (frame := take(*args)) is not None
            return frame

        frames._take_copied_early = take_and_count
        if bus:
            emulate_card(bus)
            choose._unusable_kernels = lambda _: ()
        else:
            choose._unusable_kernels = lambda _: tuple(set(check.KERNELS) - {"experts", "combine"})
            jobs.suits = lambda form: experts.can_stack(form) and form.down.encoding == MXFP4
            products.multiply_jobs = mxfp4_products
            steps.combine = combine
        if hasty == "release":
            frames.Frames.settle = lambda self, keep: self.collect()
        elif hasty:
            HostCard.after_copies = HostCard.signal_copies = lambda self: None
    finish = Forward.finish

    def finish_and_log(self):
        logits = finish(self)
        COUNTS["passes"] += 1
        HostCard.is_short = COUNTS["passes"] == short_after
        with Path(log).open("a") as file:
            print(json.dumps(COUNTS), file=file)
        return logits

    Forward.finish = finish_and_log


def emulate_card(bus, setattr=setattr):
    """An emulated kernel runs when it is called, so it cannot be given its experts later.

    The CPU's experts do run late: they read their slots only when something waits for them.
    """
    sys.path.append(str(Path(__file__).parents[2]))
    from support import emulation

    one_row, build, relay = frames.Frames.one_row, frames._one_row_function, transfers.relay

    def collect_first(self, x, weights, form, waves, before):
        if (given := one_row(self, x, weights, form, waves, before)) is None:
            return None
        self.collect()
        return build(self.card.read_table, form)(*given)

    def counted_relay(*args):
        COUNTS["relays_of_experts" if args[-1] else "relays_of_trunk"] += 1
        return relay(*args)

    def late(relay, form, compiled=cpu_experts._compiled):
        def launch(tickets, x, before):
            memory = mx.array(np.full(before.nbytes, 0xFF, np.uint8))

            def run():
                result = compiled(relay, form)(tickets, x, before)
                np.asarray(memory)[:] = np.array(result.reshape(-1).view(mx.uint8))

            DUE.append(run)
            return memory.view(before.dtype).reshape(before.shape)

        return launch

    emulation.install("cuda", setattr)
    setattr(cpu_experts, "_compiled", late)
    setattr(device, "compiles", lambda: True)  # so that steps are given their matrices as on a GPU
    setattr(mx, "compile", lambda function: function)
    setattr(backend, "open_handover", lambda ring: frames.Frames(ring, HostCard()))
    setattr(frames.Frames, "one_row", collect_first)
    setattr(frames, "_one_row_function", lambda *_: lambda *arrays: arrays)
    setattr(transfers, "relay", counted_relay)
    setattr(HostCard, "copy_rate", bus)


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


def catch_up():
    due, DUE[:] = DUE[:], []  # they may wait too
    for work in due:
        work()


def _defer_work(wraps):
    """Work that is only started does not run until something waits for it."""
    real = mx.eval

    def evaluate(*arrays):
        COUNTS["waits"] += 1
        for wrap, source in wraps:
            wrap[:] = source
        catch_up()
        real(*arrays)

    mx.eval = evaluate
    mx.async_eval = lambda *arrays: None


class HostDriver:
    """A copy spoils its target at once, and reads its source only when it is waited for."""

    most_pins = None

    def __init__(self):
        self._copies, self._ended = [], 0

    def pinned(self, size):
        memory = memoryview(mmap.mmap(-1, size))
        return memory, np.frombuffer(memory, np.uint8).ctypes.data

    def pin(self, address, size):
        if COUNTS["pins"] - COUNTS["unpins"] == self.most_pins:
            return False
        COUNTS["pins"] += 1
        return True

    def unpin(self, address):
        assert self.most_pins is None or self._ended == len(self._copies)
        COUNTS["unpins"] += 1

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
    download_s = 0
    copy_rate = 25e9
    is_short = False  # of memory, for the next allocation

    def __init__(self):
        self.driver, self._used = HostDriver(), 0
        self._table = mx.array(np.zeros(1024, np.uint32))

    def allocate(self, shapes):
        if HostCard.is_short:
            HostCard.is_short = False
            raise RuntimeError("cudaMallocAsync(&data, size, stream) failed: out of memory")
        placed = []
        for rows, size in shapes:
            start, self._used = self._used, self._used + -(-rows * size // 256) * 256
            placed.append(
                (MEMORY[start : start + rows * size].reshape(rows, size), MEMORY_AT + start)
            )
        assert self._used <= MEMORY.size
        return placed

    def after_copies(self):
        mark = self.driver.mark()
        DUE.append(lambda: self.driver.wait(mark))

    signal_copies = after_copies

    def write_table(self, words, floats):
        both = np.append(words.view(np.uint32), floats.view(np.uint32))
        np.asarray(self._table)[: both.size] = both

    def upload(self, values):
        return mx.array(values)

    def download(self, arrays):
        arrays = [array.astype(mx.float32) for array in arrays]
        self._downloaded_at = time.monotonic() + self.download_s

        def finish():
            mx.eval(*arrays)
            return [np.array(array) for array in arrays]

        return finish

    def is_downloading(self):
        return time.monotonic() < self._downloaded_at

    def read_table(self, words, after):
        return self._table[:words]


def combine(values, weights):
    """With the bits of the stock operations."""
    rows, sums, _ = weights.shape
    if rows == sums == 1:
        return experts.sum_of_rows(values, weights[0])
    return (weights @ values.astype(mx.float32)).reshape(rows, -1).astype(values.dtype)


def mxfp4_products(jobs, x, form, buffers, before):
    """That kernel, lazily: it reads the jobs, and the bytes at their addresses, when it runs."""
    (rows, cols, _), words = form, jobs.view(mx.uint32)
    present = (jobs.view(mx.int32)[:, 8] >= 0)[:, None]
    offsets = ((words[:, 0:4:2] - (MEMORY_AT & 0xFFFFFFFF)) * present)[..., None]
    codes = MEMORY[offsets[:, 0] + mx.arange(rows * cols // 2)].view(mx.uint32)
    scales = MEMORY[offsets[:, 1] + mx.arange(rows * cols // 32)]
    planes = [plane.reshape(jobs.shape[0], rows, -1) for plane in (codes, scales)]
    inputs, order = x[words[:, 8] * present[:, 0]][:, None], mx.argsort(words[:, 9])
    values = mx.quantized_matmul(inputs, *planes, mode="mxfp4").squeeze(1)[order]
    return mx.where(present[order], values, mx.nan if before is None else before)
