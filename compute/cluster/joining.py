"""Connecting a compute process to those of the other ranks."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from deltafin_pipe.compute.cluster.experts import ParallelExperts
from deltafin_pipe.compute.cluster.lockstep import Lockstep
from deltafin_pipe.compute.cluster.transport import Transport
from deltafin_pipe.compute.experts import StreamingExperts
from deltafin_pipe.compute.messages import Share


def join(
    share: Share, inbox: "SimpleQueue[Any]"
) -> tuple[Lockstep, Callable[..., StreamingExperts]]:
    """Connect, and return the cluster's replacements for the inbox and for `StreamingExperts`."""
    transport = Transport(share)
    lockstep = Lockstep(transport, share.rank, inbox)
    return lockstep, partial(ParallelExperts, share, transport, lockstep)
