"""Changes the compute process for a test. Python imports it when it is on PYTHONPATH.

TEST_STAND_IN is JSON: `kind` ("metal" or "cuda"), `log` (a file for the counts), and optionally
`card` (its bytes; without them it works in the host's memory), `download_s` (how long its gates
take), `most_pins` (slots), `bus` (see `stand_in.install`), `short_after` (so many passes, one
allocation fails) and `hasty` (do not wait where it is needed, which must be noticed).
TEST_KERNELS is JSON too, for `own_kernels.install`.
TEST_COMPILE compiles steps as on a GPU, and TEST_BUDGETS names a file for what each pass costs.
TEST_CARD_BYTES hides the rest of a real card, and TEST_BUS is the rate that it finds for copies.
TEST_ROUTES names an .npz of choices to force.
TEST_BLOCK_ROWS sets the size of a block, and TEST_PEAKS names a file for each pass's memory in MLX.
"""

import json
import os
import sys


def _force_routes(path):
    import numpy as np

    from deltafin_pipe.compute.layers.routing import Routing

    routes = (layer.astype(np.intp) for prompt in np.load(path).values() for layer in prompt)

    def select(self, logits, bias):
        chosen = np.ascontiguousarray(next(routes))
        return chosen, self._weights(logits, bias, chosen, listed=True)

    Routing.select = select


def _log_peaks(path):
    import mlx.core as mx

    from deltafin_pipe.compute.forward import Forward

    begin, finish = Forward.__init__, Forward.finish

    def begin_and_reset(self, *args):
        mx.synchronize()
        mx.reset_peak_memory()
        self.before = mx.get_active_memory()
        begin(self, *args)

    def finish_and_log(self):
        outputs = finish(self)
        with open(path, "a") as file:
            print(mx.get_peak_memory() - self.before, file=file)
        return outputs

    Forward.__init__, Forward.finish = begin_and_reset, finish_and_log


def _own_kernels():
    import own_kernels

    own_kernels.install(**json.loads(os.environ["TEST_KERNELS"]))


if sys.orig_argv[4:5] == ["backend"] and "TEST_KERNELS" in os.environ:
    _own_kernels()
if sys.orig_argv[4:5] == ["compute"]:
    if "TEST_BLOCK_ROWS" in os.environ:  # before other modules import it
        from deltafin_pipe.compute.backends import base

        base.BLOCK_ROWS = int(os.environ["TEST_BLOCK_ROWS"])
    if "TEST_PEAKS" in os.environ:
        _log_peaks(os.environ["TEST_PEAKS"])
    if "TEST_COMPILE" in os.environ:
        from deltafin_pipe.compute.backends.mlx import device

        device.compiles = lambda: True
    if "TEST_STAND_IN" in os.environ:
        import stand_in

        stand_in.install(**json.loads(os.environ["TEST_STAND_IN"]))
    if "TEST_KERNELS" in os.environ:
        _own_kernels()
    if "TEST_BUDGETS" in os.environ:
        import budgets

        budgets.install(os.environ["TEST_BUDGETS"])
    if "TEST_CARD_BYTES" in os.environ:
        from deltafin_pipe.compute.backends.mlx import device

        device.usable_bytes = lambda: int(os.environ["TEST_CARD_BYTES"])
    if "TEST_BUS" in os.environ:
        from deltafin_pipe.compute.backends.mlx.cuda.card import Card

        Card.copy_rate = float(os.environ["TEST_BUS"])
    if "TEST_ROUTES" in os.environ:
        _force_routes(os.environ["TEST_ROUTES"])
