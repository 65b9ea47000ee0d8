"""What is left when an engine ends, and what must not end it."""

import gc
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from deltafin_pipe import Engine, EngineError
from support.faults import copies, family, is_gone, wait_until
from support.startup import with_startup


def test_an_engine_that_is_dropped_or_closed_leaves_nothing(small_k3):
    dropped = Engine(small_k3)
    dropped.load(prompt_tokens=1)  # which leaves room for a reply
    generation = dropped.stream([1], max_new=2, ignore_eos=True)
    ours = family().values()
    del dropped
    assert len(generation.result().ids) == 2
    del generation
    gc.collect()
    assert len(ours) >= 2 and all(map(is_gone, ours))

    closed = Engine(small_k3)
    closed.close()
    with pytest.raises(EngineError, match="closed"):
        closed.generate([1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and a ring that can shrink")
def test_closing_frees_the_ring_while_another_process_still_has_it(small_k3):
    """A killed process keeps it for as long as it takes to exit."""
    with Engine(small_k3) as engine:
        engine.generate([1], max_new=1)
        files = Path(f"/proc/{engine._core.running[0]._compute.process.pid}/fd").iterdir()
        with next(file for file in files if "memfd:deltafin" in os.readlink(file)).open() as ring:
            assert os.fstat(ring.fileno()).st_blocks
            engine.close()
            assert not os.fstat(ring.fileno()).st_blocks


FORKING = """
import os, sys
from deltafin_pipe import Engine

with Engine(sys.argv[1]) as engine, engine.stream([1], max_new=300, ignore_eos=True) as running:
    if not os.fork():
        sys.exit()
    os.wait()
    print(running.result().finish_reason, len(engine.generate([1], max_new=1).ids))
"""


def test_a_fork_that_exits_leaves_the_engine_and_its_requests_alone(small_k3):
    assert subprocess.check_output([sys.executable, "-c", FORKING, small_k3]) == b"length 1\n"


FAILING_ROUTER = """
    import os, signal, sys
    if sys.orig_argv[4:5] == ["router"]:
        import subprocess
        real = subprocess.Popen

        def only_one(*args, **kwargs):
            reader = real(*args, **kwargs)
            os.kill(reader.pid, signal.SIGSTOP)
            with open({file!r}, "w") as file:
                file.write(str(reader.pid))
            subprocess.Popen = lambda *args, **kwargs: os.close(-1)
            return reader

        subprocess.Popen = only_one
"""


def test_a_router_that_fails_to_start_leaves_no_reader(small_k3, tmp_path, monkeypatch):
    env = with_startup(tmp_path / "site", FAILING_ROUTER.format(file=str(tmp_path / "pid")))
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    with pytest.raises(EngineError, match="the router process failed"):
        Engine(small_k3, copies(small_k3, tmp_path, 2)).generate([1])
    with suppress(psutil.NoSuchProcess):
        reader = psutil.Process(int((tmp_path / "pid").read_text()))
        try:
            wait_until(lambda: is_gone(reader), 10)
        finally:
            reader.kill()


def test_an_engine_that_is_closed_while_it_loads_leaves_nothing(small_k3):
    engine, before, ours = Engine(small_k3), psutil.Process().children(recursive=True), set()

    def close(done, total):
        ours.update(p for p in psutil.Process().children(recursive=True) if p not in before)
        engine.close()

    with pytest.raises(EngineError, match="closed"):
        engine.load(progress=close)
    assert len(ours) >= 3 and all(map(is_gone, ours))
