"""The one collective that the ranks use, on MLX's distributed layer."""

import os
import signal
import sys
import time
from typing import NoReturn

import mlx.core as mx
import numpy as np
from xxhash import xxh3_64_digest

from deltafin_pipe.compute.messages import Share
from deltafin_pipe.readers.tensors import Bytes
from deltafin_pipe.readers.util.errors import EngineError
from deltafin_pipe.readers.util.logs import log

_CONNECT_S = 30
_SUM_BYTES = 8


class Transport:
    def __init__(self, share: Share) -> None:
        self._patience, self._serial = share.patience, 0
        name = _backend()
        self._device = mx.gpu if name == "nccl" else mx.cpu
        _silence_mlx()
        # MLX waits for its peers without a limit and with the GIL, so no thread could end this.
        signal.alarm(_CONNECT_S)
        try:
            self._group = mx.distributed.init(strict=True, backend=name)
        except (RuntimeError, ValueError) as error:
            raise EngineError(
                f"MLX's {name} transport did not start ({' '.join(str(error).split())}): check "
                "the addresses in MLX_HOSTFILE and the firewalls"
            ) from None
        finally:
            signal.alarm(0)
        found = self._group.rank(), self._group.size()
        if found != (share.rank, share.size):
            raise EngineError(
                f"MLX's {name} transport made this rank {found[0]} of {found[1]}, and not "
                f"{share.rank} of {share.size}: make its variables agree with MLX_HOSTFILE"
            )

    def gather(self, ours: Bytes) -> Bytes:
        """Every rank's bytes, of which each gives as many: [n] -> [ranks, n].

        When a peer is lost, MLX's ring may return whatever was in its buffer and raise nothing.
        So each part has a checksum, which the count of calls seeds.
        """
        self._serial += 1
        sealed = np.concatenate([ours, np.frombuffer(self._sum(ours), np.uint8)])
        try:
            result = mx.distributed.all_gather(
                mx.array(sealed[None]), group=self._group, stream=self._device
            )
            mx.eval(result)
        except RuntimeError:
            self._broken()
        parts: Bytes = np.asarray(result)
        if any(self._sum(part[:-_SUM_BYTES]) != part[-_SUM_BYTES:].tobytes() for part in parts):
            self._broken()
        return parts[:, :-_SUM_BYTES]

    def _sum(self, data: Bytes) -> bytes:
        return xxh3_64_digest(data.data, self._serial)

    def _broken(self) -> NoReturn:
        time.sleep(self._patience)  # if a rank was lost, the heartbeat can say which
        raise EngineError("MLX's link between the ranks failed: check the cables, and run again")


def _backend() -> str:
    """MLX's own choice would be the ring whenever there is a host file."""
    if "MLX_JACCL_COORDINATOR" in os.environ:
        return "jaccl"
    return "nccl" if "NCCL_HOST_IP" in os.environ else "ring"


def _silence_mlx() -> None:
    """It prints a dozen lines for each closed socket. Our own log keeps standard error."""
    if log.settings.level != "debug":
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
