import pytest

from deltafin_pipe.readers.ipc.child import Child

FAILING = """
from deltafin_pipe.readers.ipc.child import child_main

def serve(parent):
    parent.send("started")
    raise {error}

child_main(serve)
"""


@pytest.mark.parametrize("error", ["EOFError", "ValueError"])
def test_a_failed_child_stays_until_its_channel_closes_and_no_longer(tmp_path, monkeypatch, error):
    (tmp_path / "failing.py").write_text(FAILING.format(error=error))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    child = Child("failing", "failing")
    try:
        assert child.channel.receive() == "started"
        if error != "EOFError":
            assert error in child.channel.receive().reason
        assert not child.wait(0.1)
        child.channel.close()
        assert child.wait(60) and child.process.returncode == 0
    finally:
        child.stop()


MISSING_A_SIGNAL = """
import signal, threading, time
from deltafin_pipe.readers.ipc.child import child_main
from deltafin_pipe.readers.ipc.exiting import before_exit

def serve(parent):
    before_exit(lambda: parent.send(threading.current_thread().name))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    parent.send("started")
    signal.sigwait([signal.SIGHUP])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    time.sleep(600)

child_main(serve)
"""


def test_the_main_thread_cleans_up_even_if_it_misses_a_signal(tmp_path, monkeypatch):
    (tmp_path / "missing.py").write_text(MISSING_A_SIGNAL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    child = Child("missing", "missing")
    try:
        assert child.channel.receive() == "started"
        child.process.stdin.close()
        assert child.channel.receive() == "MainThread"
    finally:
        child.stop()
