"""Expert parallelism: rank 0 routes, each rank runs its own experts, and all get the outputs."""

from typing import Any

import numpy as np

from deltafin_pipe.compute.backends.base import Array, Ids
from deltafin_pipe.compute.cluster.lockstep import Lockstep
from deltafin_pipe.compute.cluster.transport import Transport
from deltafin_pipe.compute.experts import StreamingExperts, Waves
from deltafin_pipe.compute.messages import Share
from deltafin_pipe.readers.tensors import FLOAT_TYPES, Floats

_BLOCK_BYTES = 1 << 22  # of outputs that a rank sends at once, to bound a prefill's memory


class ParallelExperts(StreamingExperts):
    def __init__(self, share: Share, transport: Transport, lockstep: Lockstep, *rest: Any) -> None:
        super().__init__(*rest)
        self._share, self._transport, self._lockstep = share, transport, lockstep
        self._owners = np.array(share.owners)
        self.owned = self._owners == share.rank

    def agree(self, chosen: Ids, weights: Floats) -> tuple[Ids, Floats]:
        ours = np.stack([chosen.astype(np.int32), weights.astype(np.float32).view(np.int32)])
        agreed = self._lockstep.broadcast(ours.ravel().view(np.uint8)).view(np.int32)
        ids, bits = agreed.reshape(ours.shape)
        return ids.astype(np.intp), bits.view(np.float32)

    def picks(self, chosen: Ids, weights: Floats, first_slab: int) -> dict[int, Ids]:
        picks = super().picks(chosen, weights, first_slab)
        owners, rank = self._owners, self._share.rank
        return {slab: ids for slab, ids in picks.items() if owners[slab - first_slab] == rank}

    def mixture(self, layer: int, x: Array, chosen: Ids, weights: Floats, waves: Waves) -> Array:
        outputs = self.ops.experts(x, chosen.shape[1], self.family.experts[layer].form, waves)
        return self.ops.combine(self._gather_outputs(outputs, chosen), weights)

    def total(self, outputs: Array, own_sum: Array, chosen: Ids, weights: Floats) -> Array:
        return self.ops.combine(self._gather_outputs(outputs, chosen), weights)

    def _gather_outputs(self, outputs: Array, chosen: Ids) -> Array:
        """Fill in the other ranks' outputs. They are copied, never summed, so no bit changes."""
        whole = np.require(self.ops.to_host(outputs)[0], np.float32, ["C", "W"])
        rows = whole.reshape(chosen.size, -1)
        owners = self._owners[chosen.ravel()]
        places = [np.flatnonzero(owners == rank) for rank in range(self._share.size)]
        step = max(1, _BLOCK_BYTES // rows[0].nbytes)
        for start in range(0, max(map(len, places)), step):
            self._exchange(rows, [some[start : start + step] for some in places])
        return self.ops.activations(whole)

    def _exchange(self, rows: Array, places: list[Ids]) -> None:
        """Send this rank's rows and receive the others'. `places` lists the rows of each rank."""
        ours = places[self._share.rank]
        # Sending in the backend's dtype loses nothing, since `combine` reads them in it.
        dtype = FLOAT_TYPES["BF16" if self.ops.dtype == "bfloat16" else "F32"]
        block = np.zeros((max(map(len, places)), rows.shape[1]), dtype)
        block[: len(ours)] = rows[ours]
        parts = self._transport.gather(block.ravel().view(np.uint8))
        for theirs, part in zip(places, parts, strict=True):
            if theirs is not ours:
                rows[theirs] = part.view(dtype).reshape(block.shape)[: len(theirs)]
