"""Several machines, each with a share of every layer's experts.

A run on a single machine imports only this file of the package.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deltafin_pipe.cluster.hosts import Membership

RANK, HOSTFILE = "MLX_RANK", "MLX_HOSTFILE"


def is_rank() -> bool:
    return bool(os.environ.get(RANK) or os.environ.get(HOSTFILE))


def group() -> "Membership | None":
    """The group that this process belongs to, if any."""
    if not is_rank():
        return None
    from deltafin_pipe.cluster.hosts import membership

    return membership()
