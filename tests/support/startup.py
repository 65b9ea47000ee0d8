"""Changing how every Python process of a command behaves."""

import os
import textwrap

LAGGING_DRIVE = """
    import os, threading, time
    places, preadv = threading.Semaphore({parallelism}), os.preadv

    def lagging(*args):
        with places:
            time.sleep({latency})
        return preadv(*args)

    os.preadv = lagging
"""


def with_startup(folder, code):
    """An environment in which each interpreter runs `code` first."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    return os.environ | {"PYTHONPATH": str(folder)}
