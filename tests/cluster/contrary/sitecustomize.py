"""A rank that, left to itself, would choose other experts and other tokens."""

import sys

if sys.orig_argv[4:5] == ["compute"]:
    from deltafin_pipe.compute.layers.routing import Routing
    from deltafin_pipe.compute.sampling import Sampler

    _select = Routing.select
    Routing.select = lambda self, logits, bias: _select(self, -logits, bias)
    Sampler.choose = lambda self, logits, position: int(logits.argmin())
