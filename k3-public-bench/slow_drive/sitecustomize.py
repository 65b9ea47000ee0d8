"""Makes one folder turn slow in mid-run, in any Python process that has this on its path.

SLOW_DRIVE is JSON: the `folder`, its `rate` in bytes a second once it has given `after` bytes,
and a `mark` file that gets the time at which that happened.
"""

import json
import os
import threading
import time


def _install(folder: str, after: int, rate: float, mark: str) -> None:
    real_open, real_preadv, lock = os.open, os.preadv, threading.Lock()
    on_drive: dict[int, bool] = {}
    given, busy_until = 0, 0.0

    def noting_open(path, *args, **kwargs):
        fd = real_open(path, *args, **kwargs)
        on_drive[fd] = os.fsdecode(path).startswith(folder + os.sep)
        return fd

    def slow_preadv(fd, *args):
        nonlocal given, busy_until
        count = real_preadv(fd, *args)
        if on_drive.get(fd):
            with lock:
                given += count
                if given <= after:
                    return count
                if not busy_until:
                    with open(mark, "w") as file:
                        file.write(str(time.monotonic()))
                finish = busy_until = max(busy_until, time.monotonic()) + count / rate
            time.sleep(max(0.0, finish - time.monotonic()))
        return count

    os.open, os.preadv = noting_open, slow_preadv


if "SLOW_DRIVE" in os.environ:
    _install(**json.loads(os.environ["SLOW_DRIVE"]))
