"""Which experts keep their slots after use.

Each layer has its own share, because one global order gets no hits on a cyclic scan. Within a
layer, an expert's score adds up two rates of use: over the last token or two, and over the last few
dozen. A newcomer displaces only a lower score. Of a prompt only the last rows count, so a prefill
leaves the experts that its answer is likely to use, and does not flush the others.

A long prefill may borrow slots for reading ahead, which costs the lowest scores their places. The
cache also shrinks when compute needs its memory. Scores outlast that, so an expert that lost its
place wins one back the next time that it is read.

A CUDA card adds places of a second kind, *frames*. An expert has a slot or a frame, never both: a
newcomer takes the place of the lowest score, of whichever kind that is.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Generic, TypeVar

import numpy as np

_Place = TypeVar("_Place")
# On real routes these beat any single half-life, at all sizes of cache.
_HALF_LIVES, _WEIGHTS = np.array([[0.5], [16]]), np.array([[1], [4]])  # in steps
_FADE = 2 ** (-1 / _HALF_LIVES)
_ONE_USE = _WEIGHTS * (1 - _FADE)


class ExpertCache(Generic[_Place]):
    """Keys are expert slabs: layer position * `per_layer` + expert."""

    def __init__(
        self, slots: int, layers: int, per_layer: int, frames: int = 0, owned: int | None = None
    ) -> None:
        """One of several ranks is asked for only `owned` of a layer's experts."""
        self._per_layer, self._owned = per_layer, owned or per_layer
        self._layers, self._has_frames = layers, frames > 0
        self.lent = 0  # slots that reading ahead may use for now
        self._kept: list[dict[int, _Place]] = [{} for _ in range(layers)]
        self._rates = np.zeros((layers, len(_FADE), per_layer))  # weighted; they add up to scores
        self._sums = np.zeros((layers, per_layer))
        self._scores = self._sums.ravel().data.cast("B").cast("d")  # quicker to index, by slab
        self.resize(slots, frames, {}, lambda place: True)

    def resize(
        self, slots: int, frames: int, in_frames: Mapping[int, int], stays: Callable[[_Place], bool]
    ) -> list[_Place]:
        """Returns the places that this frees: those that cannot stay, and any beyond the shares.

        `in_frames` has the frame of each expert that is still on the card.
        """
        self._slots, self.lent = slots, min(self.lent, slots)
        self._frame_shares = _shares(frames, self._layers)
        self._framed: list[dict[int, int]] = [{} for _ in range(self._layers)]
        for slab, frame in in_frames.items():
            self._framed[slab // self._per_layer][slab] = frame
        unused = set(range(frames)).difference(in_frames.values())
        self._free_frames = sorted(unused)[: frames - len(in_frames)]
        gone = [slab for kept in self._kept for slab, place in kept.items() if not stays(place)]
        return [self._kept[slab // self._per_layer].pop(slab) for slab in gone] + self._reshare()

    def __contains__(self, slab: int) -> bool:
        layer = slab // self._per_layer
        return slab in self._kept[layer] or slab in self._framed[layer]

    def __len__(self) -> int:
        return sum(map(len, self._kept))

    def pins(self, slab: int) -> bool:
        """Whether its layer has room for every expert, so that none is ever evicted."""
        return not self._has_frames and self._shares[slab // self._per_layer] >= self._owned

    def lend(self) -> list[_Place] | None:
        """Give up a slot in each layer. Returns the places that this frees, or None if it cannot.

        Pinned slots stay, since compute no longer asks before it reads them.
        """
        if self.lent == self._slots or (not self._has_frames and max(self._shares) >= self._owned):
            return None
        self.lent = min(self._slots, self.lent + self._layers)
        return self._reshare()

    def _reshare(self) -> list[_Place]:
        self._shares = _shares(self._slots - self.lent, self._layers)
        freed: list[_Place] = []
        for kept, share in zip(self._kept, self._shares, strict=True):
            if (excess := len(kept) - share) > 0:
                freed += map(kept.pop, sorted(kept, key=self._scores.__getitem__)[:excess])
        return freed

    def take_back(self) -> None:
        if self.lent:
            self.lent, self._shares = 0, _shares(self._slots, self._layers)

    def has_free_frame(self, slab: int) -> bool:
        layer = slab // self._per_layer
        return len(self._framed[layer]) < self._frame_shares[layer]

    def give_frame(self, slab: int) -> int | None:
        """The frame that an expert which is about to be lent is to be kept in, if any."""
        layer = slab // self._per_layer
        framed, kept = self._framed[layer], self._kept[layer]
        if self.has_free_frame(slab):
            framed[slab] = self._free_frames.pop() if self._free_frames else self._surplus_frame()
        elif framed and len(kept) >= self._shares[layer]:
            weakest = min(framed, key=self._scores.__getitem__)
            if self._scores[weakest] < min(self._scores[slab], self._lowest(kept)):
                framed[slab] = framed.pop(weakest)
        return framed.get(slab)

    def _surplus_frame(self) -> int:
        """After a resize, some layers have more frames than their share."""
        pairs = zip(self._framed, self._frame_shares, strict=True)
        framed = next(framed for framed, share in pairs if len(framed) > share)
        return framed.pop(min(framed, key=self._scores.__getitem__))

    def _lowest(self, slabs: Collection[int]) -> float:
        return min(map(self._scores.__getitem__, slabs), default=math.inf)

    def count_uses(self, *steps: Sequence[int]) -> None:
        """The experts of some consecutive steps in one layer."""
        if (some := next(chain(*steps), None)) is None:
            return
        layer = some // self._per_layer
        rates, first = self._rates[layer], layer * self._per_layer
        for slabs in steps:
            rates *= _FADE
            rates[:, np.array(slabs, np.intp) - first] += _ONE_USE
        rates.sum(0, out=self._sums[layer])

    def remember(self, uses: Mapping[int, int], top_k: int) -> None:
        """Start the long-run rates from how often earlier runs used each expert."""
        counts = np.zeros((self._layers, self._per_layer))
        counts.flat[list(uses)] = list(uses.values())
        self._rates[:, -1] = _WEIGHTS[-1] * top_k * counts / counts.sum(1, keepdims=True).clip(1)
        self._rates.sum(1, out=self._sums)

    def missing(self) -> list[int]:
        """The experts that would win a slot if they were read, each layer's best first."""
        by_layer = []
        for layer, share in enumerate(self._shares):
            scores, first = self._rates[layer].sum(0), layer * self._per_layer
            best = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)] + first
            slabs = [slab for slab in best.tolist() if slab not in self._framed[layer]][:share]
            by_layer.append([slab for slab in slabs if slab not in self._kept[layer]])
        return [slab for slab in chain(*zip_longest(*by_layer)) if slab is not None]

    def place(self, slab: int) -> _Place | None:
        return self._kept[slab // self._per_layer].get(slab)

    def take(self, slab: int) -> _Place | None:
        """Remove it while it is in use, so that it cannot be evicted."""
        return self._kept[slab // self._per_layer].pop(slab, None)

    def offer(self, slab: int, place: _Place) -> _Place | None:
        """Returns the place that this frees, if any: another expert's, or the one offered."""
        layer = slab // self._per_layer
        kept, freed = self._kept[layer], None
        if len(kept) >= self._shares[layer]:
            weakest = min(kept, key=self._scores.__getitem__, default=slab)
            if self._scores[weakest] >= self._scores[slab]:
                return place
            freed = kept.pop(weakest)
        kept[slab] = place
        return freed


def _shares(slots: int, layers: int) -> list[int]:
    return [slots * (n + 1) // layers - slots * n // layers for n in range(layers)]
