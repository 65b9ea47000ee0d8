"""Compute's side of the conversation with the router, with the test in the router's place."""

from deltafin_pipe.compute.slabs import SlabClient
from deltafin_pipe.readers.ipc.channel import channel_pair
from deltafin_pipe.readers.ipc.messages import Place, Ready


def test_only_pinned_experts_stop_the_guessing():
    """A rank may own none of a layer's chosen experts. That says nothing of the next layer's."""
    ours, router = channel_pair()
    with ours.socket, router.socket:
        slabs = SlabClient(ours, wave=1)
        assert not list(slabs.borrow([], layer=0)) and not slabs.all_pinned
        router.send(Ready([Place(8, 0, (0,), pinned=True)]))
        for pinned in (False, True):
            assert len(list(slabs.borrow([8], layer=1))) == 1 and slabs.all_pinned == pinned
        assert not list(slabs.borrow([], layer=2)) and slabs.all_pinned
