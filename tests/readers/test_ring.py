"""The ring as a Mac makes it, with `posix_ipc`, and as conda's Python does, on any system."""

import os

import posix_ipc
import pytest

from deltafin_pipe import Engine
from deltafin_pipe.readers.ipc import ring


def test_an_engine_gives_the_same_logits_from_it_and_leaves_no_name(small_k3, monkeypatch):
    def logits():
        with Engine(small_k3, cache=0) as engine:
            return engine.generate([1, 2, 3], max_new=4, ignore_eos=True).logits_sha256

    usual, names, real = logits(), [], posix_ipc.SharedMemory
    monkeypatch.setattr(ring, "memfd", ring.posix_shared_memory)
    monkeypatch.setattr(
        posix_ipc, "SharedMemory", lambda name, flags: names.append(name) or real(name, flags)
    )
    assert logits() == usual
    (name,) = names
    assert len(name) <= 31
    with pytest.raises(posix_ipc.ExistentialError):
        real(name)


def test_a_python_without_memfd_create_makes_one_that_children_do_not_inherit(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(ring.shared_memory(), "rb") as made:
        assert not os.get_inheritable(made.fileno())
