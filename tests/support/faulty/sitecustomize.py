"""Makes real child processes misbehave. Python imports it by itself when it is on PYTHONPATH.

TEST_FAULTS is a JSON list of faults. One with a `drive` acts in that drive's reader, from its
`after`-th read, and only while the file `when` exists, if that is given.
"""

import errno
import json
import os
import random
import sys
import time
from itertools import count
from pathlib import Path

FAULTS = json.loads(os.environ.get("TEST_FAULTS", "[]"))
NAME = sys.orig_argv[4] if len(sys.orig_argv) > 4 else ""


def _break_reads(fault):
    real_read, real_open, reads, kind = os.preadv, os.open, count(), fault["kind"]

    def is_direct(fd):
        import fcntl

        return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT

    def preadv(fd, buffers, offset):
        read = next(reads)
        active = read >= fault.get("after", 0) and os.path.exists(fault.get("when", "/"))
        if not active:
            return real_read(fd, buffers, offset)
        if kind == "delay":
            time.sleep(random.random() ** 4 * 0.01)
        elif kind == "slow":
            time.sleep(len(buffers[0]) / fault.get("rate", 2.5e6))
        elif kind == "short":
            return min(real_read(fd, buffers, offset), random.choice([1000, 16384, 20000]))
        elif kind == "eio" or (kind in ("einval", "efault") and is_direct(fd)):
            number = getattr(errno, kind.upper())
            buffers[0][:] = b"\xff" * len(buffers[0])
            raise OSError(number, os.strerror(number))
        elif kind == "hang":
            while os.path.exists(fault.get("when", "/")):
                time.sleep(0.01)
        elif kind == "ration":
            with open(fault["asked"], "ab") as asked:
                asked.write(b".")
            while read >= os.path.getsize(fault["allowed"]):
                time.sleep(0.001)
        elif kind == "die":
            os.kill(os.getpid(), 9)
        return real_read(fd, buffers, offset)

    def refuse_direct(path, flags, *args, **kwargs):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, *args, **kwargs)

    os.preadv = preadv
    if kind == "refuse_open":
        os.open = refuse_direct


def _prefetch_wrongly():
    from deltafin_pipe.router.prefetch import PrefetchPolicy

    def likely(self, chosen, chances, each, account):
        return {e: 1.0 for e in range(max(chosen)) if e not in chosen[:4]}

    PrefetchPolicy.likely = likely


def _fail_in_mlx(fault):
    from deltafin_pipe.compute.backends.mlx.backend import MlxBackend

    def fail(*_):
        raise RuntimeError(fault["message"])

    setattr(MlxBackend, fault["operation"], fail)


class _PatientInbox:
    """See `Orders` in support/faults.py."""

    def __init__(self, file, inbox, send):
        self._file, self._inbox, self._send = Path(file), inbox, send
        self._met = self._owed = self._progress = 0

    def send(self, message):
        if type(message).__name__ == "Progress":
            self._progress = message.done / message.total
        self._send(message)

    def empty(self):
        self._look()
        return not self._owed and self._inbox.empty()

    def get(self):
        message = self._inbox.get()
        self._look()
        self._owed, self._progress = max(0, self._owed - 1), 0
        return message

    def _look(self):
        if not self._owed and (lines := self._file.read_text().splitlines()[self._met :]):
            orders, progress = map(float, lines[0].split())
            if self._progress >= progress:
                self._met, self._owed = self._met + 1, orders


def _wait_for_orders(fault):
    from deltafin_pipe.compute.generation.batcher import Batcher

    real = Batcher.__init__

    def init(self, runtime, load, memory, inbox, send, *rest):
        patient = _PatientInbox(fault["file"], inbox, send)
        real(self, runtime, load, memory, patient, patient.send, *rest)

    Batcher.__init__ = init


def _leave_drafts_untimed():
    from deltafin_pipe.compute.generation.estimates import BlockCost

    BlockCost.observe = lambda *_: None


for _fault in FAULTS:
    if "drive" in _fault and f"reader of {_fault['drive']}" == NAME:
        _break_reads(_fault)
    elif _fault["kind"] == "wrong_prefetches" and NAME == "router":
        _prefetch_wrongly()
    elif _fault["kind"] == "orders" and NAME == "compute":
        _wait_for_orders(_fault)
    elif _fault["kind"] == "untimed_drafts" and NAME == "compute":
        _leave_drafts_untimed()
    elif _fault["kind"] == "mlx_error" and NAME == "compute":
        _fail_in_mlx(_fault)
