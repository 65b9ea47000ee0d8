"""Running the real command."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "deltafin_pipe"]


def run_cli(*args, **kwargs):
    kwargs = {"capture_output": True, "text": True, "timeout": 240, **kwargs}
    return subprocess.run([*COMMAND, *map(str, args)], **kwargs)


def run_json(*args, **kwargs):
    done = run_cli(*args, "--json", **kwargs)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*args, **kwargs):
    """The one line with which the command refuses."""
    done = run_cli(*args, **kwargs)
    assert done.returncode != 0, done.stdout
    lines = done.stderr.strip().splitlines()
    assert len(lines) == 1, done.stderr
    return lines[0]
