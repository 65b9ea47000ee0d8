"""What the ranks check at the start."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

from deltafin_pipe import DeltafinError, InputError, ModelError
from deltafin_pipe.cluster import control, group
from deltafin_pipe.cluster.hosts import Address, Membership
from deltafin_pipe.cluster.shares import share_out
from support.checkpoints import make_k3
from support.cli import refusal
from support.faults import wait_until
from support.ranks import ENGINE, REQUEST, Group, on_loopback, with_file


def test_another_model_with_the_same_config_is_refused(small_k3, tmp_path):
    with Group(tmp_path, 2) as ranks:
        for rank, model in enumerate((small_k3, make_k3(tmp_path / "other", seed=1))):
            ranks.start(rank, "run", model, *REQUEST)
        for rank in (0, 1):
            assert f"{ranks.name(1)} has another model than rank 0" in ranks.error(rank)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--dtype", "bfloat16"], "has --dtype bfloat16, and rank 0 has float32"),
        (["--memory", "10MB"], "raise --memory"),
    ],
)
def test_another_ranks_settings_are_reported_once(small_k3, tmp_path, args, said):
    line = refusal(*with_file(tmp_path, {}, {"args": args}), "run", small_k3, *ENGINE, *REQUEST)
    assert "rank 1 (127.0.0.1:" in line
    assert said in line


def test_a_state_folder_is_refused(small_k3, tmp_path):
    flags = *REQUEST, "--state-dir", tmp_path
    assert "leave out --state-dir" in refusal(*on_loopback(2), "run", small_k3, *flags)


def members(ranks, rank):
    return Membership(rank, tuple(Address("127.0.0.1", port) for port in ranks.ports))


@pytest.mark.parametrize("jobs", [("place", "place"), ("place", "generate")])
def test_another_version_or_command_is_refused(tmp_path, monkeypatch, jobs):
    numbers, ranks, same = count(), Group(tmp_path, 2), len(set(jobs)) == 1
    monkeypatch.setattr(control.metadata, "version", lambda name: str(same and next(numbers)))
    with ThreadPoolExecutor() as pool:
        for joined in [pool.submit(control.Control, members(ranks, n), jobs[n]) for n in (0, 1)]:
            with pytest.raises(DeltafinError, match="has deltafin-pipe" if same else "to generate"):
                joined.result()


def test_a_rank_that_never_comes_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "JOIN_S", 0.3)
    ranks = Group(tmp_path, 2)
    for rank in (0, 1):
        with pytest.raises(DeltafinError, match=rf"rank {1 - rank} \(.*\) did not join"):
            control.Control(members(ranks, rank), "place")


def test_a_stray_connection_does_not_take_a_ranks_place(tmp_path):
    def knock():
        stray = sockets.enter_context(socket.socket())  # on macOS, each can try only once
        return stray.connect_ex(("127.0.0.1", ranks.ports[1])) == 0 and stray.send(b"GET /\r\n")

    ranks = Group(tmp_path, 2)
    with ThreadPoolExecutor() as pool, ExitStack() as sockets:
        second = pool.submit(control.Control, members(ranks, 1), "place")
        wait_until(knock)
        first = control.Control(members(ranks, 0), "place")
        theirs = pool.submit(second.result().gather, "b", str)
        assert first.gather("a", str) == theirs.result() == ["a", "b"]
        first.leave()


@pytest.mark.parametrize(
    ("rank", "hosts", "said"),
    [
        ("", "[]", "set both"),
        ("0", "127.0.0.1", "not a host file"),
        ("2", '[["127.0.0.1:1"], ["127.0.0.1:2"]]', "count them from 0"),
        ("0", '[["127.0.0.1:1"], ["127.0.0.1"]]', "not an address"),
        ("0", '[["127.0.0.1:1"], ["127.0..1:2"]]', "not an address"),
        ("0", '[["127.0.0.1:1"], []]', "as many addresses"),
        ("0", '[["127.0.0.1:1"], ["127.0.0.1:1"]]', "each its own"),
    ],
)
def test_bad_variables(tmp_path, monkeypatch, rank, hosts, said):
    (tmp_path / "hosts").write_text(hosts)
    monkeypatch.setenv("MLX_RANK", rank)
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    with pytest.raises(InputError, match=said):
        group()


def test_shares_follow_speed_holdings_and_room():
    def sizes(*args, **kwargs):
        owners = share_out(*args, **kwargs)
        return [owners.count(rank) for rank in range(len(args[1]))]

    assert sizes(896, [7, 14, 7]) == [224, 448, 224]
    assert sizes(8, [1, 1000]) == [1, 7]
    assert sizes(8, [1, 3], rooms=[8, 2]) == [6, 2]
    assert share_out(4, [1, 9], held=[None, [0, 3]]) == [1, 0, 0, 1]
    with pytest.raises(ModelError, match="no rank holds 1 of"):
        share_out(4, [1, 1], held=[[0], [1, 3]])
    with pytest.raises(InputError, match=r"room for 1 \+ 2 of"):
        share_out(4, [1, 1], rooms=[1, 2])
