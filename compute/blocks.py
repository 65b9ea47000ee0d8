"""One layer of a pass, with the pass's rows taken in blocks.

Every block goes through attention and the gate. Then each expert runs once, on its rows from all
the blocks, and every block finishes the layer. So a row keeps only its hidden state and its
experts' inputs and outputs. The wide products in between exist for one block at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from deltafin_pipe.compute.backends.base import BLOCK_ROWS, Array
from deltafin_pipe.compute.experts import LayerExperts
from deltafin_pipe.compute.layers.base import Pass, Segment, Trunk
from deltafin_pipe.compute.layers.decoder import DecoderLayer
from deltafin_pipe.compute.layers.feed_forward import Mixture


@dataclass(slots=True)
class Block:
    """Consecutive rows of a pass, which take the trunk together."""

    rows: slice  # among those of the pass
    segments: Sequence[Segment]  # their rows count from the block's first
    hidden: list[Array]


def block_spans(rows: int) -> list[tuple[int, int]]:
    """The blocks are of one size, give or take a row, so that each reuses the last's buffers."""
    count = -(-rows // BLOCK_ROWS)
    return list(pairwise(rows * n // count for n in range(count + 1)))


def cut_into_blocks(segments: Sequence[Segment], hidden: list[Array]) -> list[Block]:
    rows = segments[-1].rows.stop
    if rows <= BLOCK_ROWS:
        return [Block(slice(0, rows), segments, hidden)]
    blocks = []
    for start, stop in block_spans(rows):
        inside = []
        for state, own in segments:
            first, end = max(own.start, start), min(own.stop, stop)
            if first < end:
                later = state.after(first - own.start)
                inside.append(Segment(later, slice(first - start, end - start)))
        blocks.append(Block(slice(start, stop), inside, [array[start:stop] for array in hidden]))
    return blocks


def run_dense(layer: DecoderLayer, trunk: Trunk, blocks: Sequence[Block]) -> None:
    for block in blocks:
        x, midway = layer.first_half(Pass(trunk.ops, trunk, block.segments), block.hidden)
        block.hidden = layer.second_half(trunk, midway, x)
        if len(blocks) > 1:
            trunk.ops.pace(*block.hidden)


def run_mixture(
    layer: DecoderLayer,
    mixture: Mixture,
    trunk: Trunk,
    blocks: Sequence[Block],
    experts: LayerExperts,
) -> None:
    ops, several, inputs, waiting = trunk.ops, len(blocks) > 1, [], []
    for block in blocks:
        x, midway = layer.first_half(Pass(ops, trunk, block.segments), block.hidden)
        block.hidden = []
        experts.route(x, last=block is blocks[-1])
        x, *others = mixture.before_experts(trunk, x)
        if several:  # x may be a slice, which would keep all of a wider array
            x = ops.take(x, np.arange(x.shape[0]))
        if others:
            ops.start(x, *others)  # while the experts are being read
        inputs.append(x)
        waiting.append((midway, others))
    if several:
        x, inputs = ops.concat(inputs), []

    def preview(routed: Array) -> tuple[Sequence[Segment], list[Array]]:
        ((midway, others),) = waiting
        return blocks[0].segments, layer.second_half(trunk, midway, routed, *others)

    routed = experts.run(x, preview)
    for block in blocks:
        midway, others = waiting.pop(0)
        own = routed[block.rows] if several else routed
        block.hidden = layer.second_half(trunk, midway, own, *others)
