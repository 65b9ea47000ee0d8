"""Stands in for a GPU in the compute process. Python imports it when it is on PYTHONPATH.

TEST_STAND_IN is JSON: `kind` ("metal" or "cuda"), `log` (a file for the counts), and optionally
`card` (its bytes) and `hasty` (give slots back without waiting, which must be noticed).
"""

import json
import os
import sys

if sys.orig_argv[4:5] == ["compute"] and "TEST_STAND_IN" in os.environ:
    import stand_in

    stand_in.install(**json.loads(os.environ["TEST_STAND_IN"]))
