"""Changes the compute process for a test. Python imports it when it is on PYTHONPATH.

TEST_STAND_IN is JSON: `kind` ("metal" or "cuda"), `log` (a file for the counts), and optionally
`card` (its bytes) and `hasty` (give slots back without waiting, which must be noticed).
TEST_CARD_BYTES hides the rest of a real card. TEST_ROUTES names an .npz of choices to force.
"""

import json
import os
import sys


def _force_routes(path):
    import numpy as np

    from deltafin_pipe.compute.families.base import Family

    routes = (layer.astype(np.intp) for prompt in np.load(path).values() for layer in prompt)

    def select(self, logits, bias):
        chosen = next(routes)
        return chosen, self.mixing_weights(logits, chosen)

    Family.select = select


if sys.orig_argv[4:5] == ["compute"]:
    if "TEST_STAND_IN" in os.environ:
        import stand_in

        stand_in.install(**json.loads(os.environ["TEST_STAND_IN"]))
    if "TEST_CARD_BYTES" in os.environ:
        from deltafin_pipe.compute.backends.mlx import device

        device.usable_bytes = lambda: int(os.environ["TEST_CARD_BYTES"])
    if "TEST_ROUTES" in os.environ:
        _force_routes(os.environ["TEST_ROUTES"])
