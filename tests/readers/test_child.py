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
def test_a_failed_child_stays_until_its_channel_closes_and_no_longer(tmp_path, error):
    (tmp_path / "failing.py").write_text(FAILING.format(error=error))
    child = Child("failing", "failing", environment={"PYTHONPATH": str(tmp_path)})
    try:
        assert child.channel.receive() == "started"
        if error != "EOFError":
            assert error in child.channel.receive().reason
        assert not child.wait(0.1)
        child.channel.close()
        assert child.wait(60) and child.process.returncode == 0
    finally:
        child.stop()
