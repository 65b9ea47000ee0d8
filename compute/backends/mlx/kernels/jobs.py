"""Many experts in three launches: every gate and up, the activation, then every down.

A *job* applies one of an expert's matrices to one row. It finds the matrix's planes by their
*places*: addresses on a CUDA card, and on Metal a buffer's number times 2^32 plus an offset.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from deltafin_pipe.compute.backends.base import ExpertForm, Ids
from deltafin_pipe.compute.backends.mlx import fused
from deltafin_pipe.compute.backends.mlx.experts import Upload
from deltafin_pipe.compute.backends.mlx.kernels import products
from deltafin_pipe.util.stand_ins import replaceable

_INPUT, _OUTPUT = 8, 9  # words of a job

Places = NDArray[np.uint64]
"""A row for each expert, with the places of gate's planes, up's, then down's."""


@cache
def suits(form: ExpertForm) -> bool:
    return all(map(products.suits, form[:3]))


@cache
def alignment(form: ExpertForm) -> int:
    """In bytes, of each place. Published shards are aligned to 8, which 4-bit codes allow."""
    return 8 if all(part.encoding.bits == 4 for part in form[:3]) else 16


@cache
def _columns(form: ExpertForm) -> Ids:
    """[3, 4]: which of an expert's places each of a job's is, for gate, up and down."""
    ends = np.cumsum([len(part.plane_bytes) for part in form[:3]])
    columns: Ids = np.minimum(np.append(0, ends[:2])[:, None] + np.arange(4), ends[:, None] - 1)
    return columns


@lru_cache(256)
def _blank(form: ExpertForm, jobs: int) -> NDArray[np.int32]:
    """[3, jobs, JOB_WORDS], all left out. Gate and up may share a launch, and so an output."""
    table = np.zeros((3, jobs, products.JOB_WORDS), np.int32)
    table[..., _INPUT], table[..., _OUTPUT] = -1, np.arange(jobs)
    table[1, :, _OUTPUT] += jobs * (form.gate == form.up)
    return table


def job_table(
    form: ExpertForm, places: Places, rows: Ids | int, jobs: int, at: Ids | None = None
) -> NDArray[np.int32]:
    """The first jobs, or those `at`, apply the experts to those rows of x. Others are left out."""
    table, count = _blank(form, jobs).copy(), len(places)
    if count:
        own = slice(count) if at is None else at
        table.view(np.uint64)[:, own, :4] = places[:, _columns(form)].swapaxes(0, 1)
        table[:2, own, _INPUT], table[2, own, _INPUT] = rows, table[0, own, _OUTPUT]
    return table


class PickOutputs:
    """The outputs of a pass of a few rows, by pick, filled as its experts arrive in groups.

    Every group is launched with a job for each pick, so one compiled graph serves them all, and
    the last leaves nothing to be put together.
    """

    def __init__(self, x: mx.array, top_k: int, form: ExpertForm, upload: Upload) -> None:
        self.x, self.top_k, self.form, self._upload = x, top_k, form, upload
        self.picks = np.arange(x.shape[0] * top_k)
        self.values = zeros((self.picks.size, form.down.rows), x.dtype)

    @replaceable("add_experts", hot=True)
    def add(self, picks: Sequence[Ids], places: Places, buffers: Sequence[mx.array] = ()) -> None:
        """Add those experts to `values`, which the caller starts. Only Metal has `buffers`."""
        own, places = by_pick(picks, places)
        table = job_table(self.form, places, own // self.top_k, self.picks.size)
        absent = np.bincount(own, minlength=self.picks.size) == 0
        table[2, : own.size, _OUTPUT], table[2, own.size :, _OUTPUT] = own, self.picks[absent]
        padded = [*buffers, *list(buffers[:1]) * (products.BUFFERS - len(buffers))]
        self.values = _compiled(self.form)(self._upload(table), self.x, padded, self.values)


@lru_cache(4)
def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.zeros(shape, dtype)


def by_pick(picks: Sequence[Ids], places: Places) -> tuple[Ids, Places]:
    """All the picks, each with its expert's places. An expert's picks adjoin, to share a cache."""
    every = np.concatenate(picks)
    return every, places if every.size == len(places) else places.repeat(list(map(len, picks)), 0)


@cache
def _compiled(form: ExpertForm) -> Callable[..., mx.array]:
    return fused.compiled(partial(run_jobs, form))


def run_jobs(
    form: ExpertForm,
    table: mx.array,
    x: mx.array,
    buffers: Sequence[mx.array] = (),
    before: mx.array | None = None,
) -> mx.array:
    """[jobs, Z]."""

    def apply(first: int, end: int, x: mx.array) -> mx.array:
        jobs = table[first:end].reshape(-1, products.JOB_WORDS)
        kept = before if end == 3 else None
        return products.multiply_jobs(jobs, x, form[:3][first], buffers, kept)

    return through_experts(form, apply, x)


@cache
def launches(form: ExpertForm) -> list[tuple[int, int]]:
    """Each one's range among gate, up and down."""
    if form.interleaved:
        return [(0, 1), (2, 3)]
    return [(0, 2), (2, 3)] if form.gate == form.up else [(0, 1), (1, 2), (2, 3)]


def through_experts(
    form: ExpertForm, apply: Callable[[int, int, mx.array], mx.array], x: mx.array
) -> mx.array:
    """`apply` does one of the `launches`."""
    *firsts, last = launches(form)
    gate, *others = (apply(*span, x) for span in firsts)
    if form.interleaved:
        gate, up = gate[:, 0::2], gate[:, 1::2]
    else:
        gate, up = (gate, *others) if others else mx.split(gate, 2)
    return apply(*last, fused.glu(gate, up, form.activation))
