"""Ranks on loopback, started by hand or by the launcher."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, suppress

import psutil

from support.cli import COMMAND

PROMPT = list(range(7, 27))
ENGINE = ("--threads", 1, "--dtype", "float32")
REQUEST = ("--prompt-ids", ",".join(map(str, PROMPT)), "--ignore-eos")


def on_loopback(count):
    return "cluster", "--hosts", ",".join(["127.0.0.1"] * count)


def with_file(folder, *ranks):
    """Each rank is a dict of its keys."""
    tables = [{"address": "127.0.0.1", **rank} for rank in ranks]
    lines = [
        line
        for table in tables
        for line in ("[[rank]]", *(f"{k} = {json.dumps(v, default=str)}" for k, v in table.items()))
    ]
    (folder / "cluster.toml").write_text("\n".join(lines))
    return "cluster", "--file", folder / "cluster.toml"


def everyone(*pids):
    """Those processes and their descendants."""
    roots = list(map(psutil.Process, pids))
    return [*roots, *(child for root in roots for child in root.children(recursive=True))]


class Group:
    """A host file, and the ranks that were started with it."""

    def __init__(self, folder, size):
        with ExitStack() as stack:
            places = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
            self.ports = [stack.enter_context(place).getsockname()[1] for place in places]
        self._file, self.ranks = folder / "hosts.json", {}
        self._file.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in self.ports]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks.values():
            if process.poll() is None:
                for member in everyone(process.pid):
                    with suppress(psutil.Error):
                        member.kill()
            process.communicate()

    def name(self, rank):
        return f"rank {rank} (127.0.0.1:{self.ports[rank]})"

    def variables(self, rank):
        return {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(self._file)}

    def start(self, rank, *args, env=None):
        self.ranks[rank] = subprocess.Popen(
            [*COMMAND, *map(str, args)],
            env=os.environ | self.variables(rank) | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        return self.ranks[rank]

    def end(self, rank):
        """Its status and what it wrote to standard error."""
        errors = self.ranks[rank].communicate(timeout=60)[1]
        return self.ranks[rank].returncode, errors

    def error(self, rank):
        status, errors = self.end(rank)
        assert status == 1, errors
        (line,) = errors.splitlines()
        return line
