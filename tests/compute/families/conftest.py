import functools

import numpy as np
import pytest

from deltafin_pipe.checkpoint.model import open_model
from deltafin_pipe.compute.backends.base import Expert
from deltafin_pipe.compute.backends.native import NativeBackend
from deltafin_pipe.compute.kernels.matrix import EncodedMatrix, describe
from deltafin_pipe.compute.layers.base import Pass, Segment
from deltafin_pipe.compute.layers.state import State
from deltafin_pipe.readers.tensors import decode
from support.backend_checks import make_ring
from support.checkpoints import make_published


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a name in `PUBLISHED`, which tests must not change."""
    return functools.cache(lambda name: make_published(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(scope="session")
def in_process():
    return InProcess


class InProcess:
    """Runs a model's passes on the native backend, as their trunk and experts too.

    With no other process it is quick, and a test can plant faults in its `ops`.
    """

    def __init__(self, folder):
        model = open_model(folder)
        self._family, self._placement = model.family, model.placement
        self._layout = layout = model.family.layout
        self._ring = make_ring(1, layout.slot_bytes)
        self.ops = NativeBackend(self._ring, 1)
        vectors = {
            name: decode(weight.form.encoding, 1, self._placement.planes(weight)).ravel()
            for name, weight in layout.trunk.items()
            if weight.role == "vector"
        }
        self.vector = self._family.prepare(vectors).__getitem__

    def logits(self, ids, pass_rows=None):
        """Of every position, from passes of so many rows."""
        family, state, outputs, step = self._family, State(), [], pass_rows or len(ids)
        for start in range(0, len(ids), step):
            own = np.array(ids[start : start + step], np.intp)
            p = Pass(self.ops, self, self, [Segment(state, slice(0, len(own)))])
            hidden = family.embed(p, own)
            for index in range(family.layers):
                hidden = family.layer(p, index, hidden)
            state.end_pass(len(own))
            outputs.append(family.head(p, hidden))
        return np.concatenate(outputs)

    def matrix(self, name):
        weight = self._layout.trunk[name]
        planes = tuple(self._placement.planes(weight))
        return EncodedMatrix(weight.form, describe(weight.form), planes)

    def linear(self, x, name, precise=False):
        matrices = [self.matrix(weight.name) for weight in self._layout.products[name]]
        return np.concatenate([self.ops.linear(x, matrix) for matrix in matrices], 1)

    def fused(self, step, *args):
        return step(self, *args)

    def embed(self, ids):
        return self.ops.lookup(self.matrix("model.embed_tokens"), ids)

    def route(self, layer, x):
        matrix, bias = self._family.gate(layer)
        chosen, weights = self._family.select(self.linear(x, matrix), bias and self.vector(bias))
        first = self._layout.first_expert(layer)
        waves = ([self._read(first + e, np.flatnonzero(chosen == e))] for e in np.unique(chosen))
        return lambda inputs: self.ops.mixture(inputs, weights, self._family.expert_form, waves)

    def _read(self, slab, picks):
        windows, planes = self._layout.windows(slab), self._layout.experts.planes
        for index, start, stop, offset in windows:
            data = self._placement.read(index, start, stop)
            self._ring.slot(0)[offset : offset + len(data)] = data
        offsets = [
            tuple(windows[run].slot_offset + offset for run, offset in planes[role])
            for role in ("gate", "up", "down")
        ]
        return Expert(slab, 0, *offsets, picks)
