"""Changes the compute process for a test. Python imports it when it is on PYTHONPATH.

TEST_STAND_IN is JSON: `kind` ("metal" or "cuda"), `log` (a file for the counts), and optionally
`card` (its bytes) and `hasty` (do not wait where it is needed, which must be noticed).
TEST_COMPILE compiles steps as on a GPU, and TEST_BUDGETS names a file for what each pass costs.
TEST_CARD_BYTES hides the rest of a real card. TEST_ROUTES names an .npz of choices to force.
"""

import json
import os
import sys


def _force_routes(path):
    import numpy as np

    from deltafin_pipe.compute.layers.routing import Routing

    routes = (layer.astype(np.intp) for prompt in np.load(path).values() for layer in prompt)

    def select(self, logits, bias):
        chosen = next(routes)
        scores, rows = self.scores(logits, bias), np.arange(len(chosen))[:, None]
        return chosen, self.weights(logits, scores, (rows, chosen))

    Routing.select = select


if sys.orig_argv[4:5] == ["compute"]:
    if "TEST_COMPILE" in os.environ:
        from deltafin_pipe.compute.backends.mlx import device

        device.compiles = lambda: True
    if "TEST_STAND_IN" in os.environ:
        import stand_in

        stand_in.install(**json.loads(os.environ["TEST_STAND_IN"]))
    if "TEST_BUDGETS" in os.environ:
        import budgets

        budgets.install(os.environ["TEST_BUDGETS"])
    if "TEST_CARD_BYTES" in os.environ:
        from deltafin_pipe.compute.backends.mlx import device

        device.usable_bytes = lambda: int(os.environ["TEST_CARD_BYTES"])
    if "TEST_ROUTES" in os.environ:
        _force_routes(os.environ["TEST_ROUTES"])
