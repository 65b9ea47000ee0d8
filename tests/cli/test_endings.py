"""However a run ends, it does not hang, show a traceback or leave anything behind."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from support.cli import COMMAND, refusal
from support.faults import family, inject, is_gone, wait_until


@pytest.fixture
def start(small_k3):
    started = []

    def launch(*flags):
        ask = ["--prompt", "hello", "--max-new", "100000", "--ignore-eos", "--cache", "0", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*COMMAND, "run", small_k3, *ask], **pipes))
        return started[-1]

    yield launch
    for run in started:
        run.kill()
        run.communicate()


def processes(run):
    wait_until(lambda: len(family(run.pid)) == 3)
    return {name.split()[0]: process for name, process in family(run.pid).items()}


def ending(run, children):
    error = run.communicate(timeout=60)[1].decode()
    wait_until(lambda: all(map(is_gone, children.values())))
    assert "Traceback" not in error and "Exception" not in error
    return error


@pytest.mark.parametrize("victim", ["main", "compute", "router", "reader"])
def test_sigkill_to_each_process(start, victim):
    run = start()
    run.stdout.read(1)
    children = processes(run)
    os.kill(run.pid if victim == "main" else children[victim].pid, signal.SIGKILL)
    error = ending(run, children)
    assert run.returncode != 0
    if victim != "main":
        assert error.count("\n") == 1 and f"the {victim}" in error and "SIGKILL" in error


@pytest.mark.parametrize("phase", ["load", "prefill", "decode"])
def test_ctrl_c(start, small_k3, tmp_path, monkeypatch, phase):
    trace = tmp_path / "trace.json"
    if phase == "load":
        inject(monkeypatch, {"kind": "hang", "drive": small_k3})
    slow = ["--prompt", "x" * 3000, "--prefill-rows", "1"] if phase == "prefill" else []
    run = start("--trace", trace, *slow)
    children = processes(run)
    if phase == "prefill":
        wait_until(lambda: '"delta_rule"' in trace.read_text())
    elif phase == "decode":
        run.stdout.read(1)
    run.send_signal(signal.SIGINT)
    assert ending(run, children).strip() == ""
    assert run.returncode == 130
    assert json.loads(trace.read_text())


def test_output_piped_to_head(start):
    run = start()
    run.stdout.read(1)
    children = processes(run)
    run.stdout.close()
    assert run.stderr.read() == b""
    wait_until(lambda: all(map(is_gone, children.values())))
    run.wait(60)


def test_two_runs_at_once(start):
    runs = [start("--max-new", "40") for _ in range(2)]
    first, second = (run.communicate(timeout=120) for run in runs)
    assert first == second and first[0] and [run.returncode for run in runs] == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_ring_has_no_name_and_takes_nothing_from_dev_shm(start):
    """So a /dev/shm that is small or full cannot end a run with SIGBUS."""
    run = start()
    run.stdout.read(1)
    for child in processes(run).values():
        paths = [mapping.path for mapping in psutil.Process(child.pid).memory_maps()]
        assert any(path.startswith("/memfd:deltafin-pipe-ring") for path in paths)
        assert not any(path.startswith("/dev/shm") for path in paths)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits shared memory this way")
def test_a_ring_that_the_system_refuses_is_explained(small_k3):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    line = refusal("run", small_k3, "--prompt", "a", preexec_fn=limit)
    assert "cannot make a ring" in line and "--cache" in line
