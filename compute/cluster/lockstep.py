"""Keeping every rank's batcher in step with rank 0's.

What a batcher does depends only on its messages, on the layer at which it took them, and on the
tokens and drafts that are chosen. Rank 0 therefore broadcasts all of those. Every broadcast also
carries the number of messages that wait in rank 0's inbox, and until the next one all ranks see
exactly that many. So they can check for messages between layers without a collective.
"""

from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np

from deltafin_pipe.compute.cluster.transport import Transport
from deltafin_pipe.compute.images import PromptImage
from deltafin_pipe.compute.messages import AnswerNow, Cancel, CheckpointAt, Order, Submit
from deltafin_pipe.readers.tensors import Bytes


class _Request(msgspec.Struct, tag=True):
    """The fields of a Submit that steer the batcher. Sampling is left out: rank 0 decides it."""

    request: int
    prompt: list[int]
    max_new: int
    stop_ids: frozenset[int]
    record_routes: bool
    record_logits: bool
    checkpoint_at: CheckpointAt
    prompt_logprobs: int | None
    drafts: bool
    images: Sequence[PromptImage]


class _Cancel(msgspec.Struct, tag=True):
    request: int
    answered: bool


class _AnswerNow(msgspec.Struct, tag=True):
    request: int


class Lockstep:
    """The batcher's inbox in a cluster.

    Rank 0's own queue holds the messages. Every other rank's queue gets one Wake per message.
    """

    def __init__(self, transport: Transport, rank: int, inbox: "SimpleQueue[Any]") -> None:
        self._transport, self._is_rank_0, self._inbox = transport, rank == 0, inbox
        self._announced = 0

    def broadcast(self, data: Bytes) -> Bytes:
        """Returns rank 0's bytes. Every other rank passes as many bytes, which are ignored."""
        waiting = np.array([self._inbox.qsize()], "<i8").view(np.uint8)
        first: Bytes = self._transport.gather(np.concatenate([waiting, data]))[0]
        self._announced = int.from_bytes(first[:8].tobytes(), "little")
        return first[8:].copy()

    def agree(self, decision: int) -> int:
        """Returns rank 0's decision."""
        return int(self.broadcast(np.array([decision], "<i8").view(np.uint8)).view("<i8")[0])

    def least(self, value: int) -> int:
        """Returns the smallest of all the ranks' values."""
        values = self._transport.gather(np.array([value], "<i8").view(np.uint8))
        return min(int.from_bytes(each.tobytes(), "little", signed=True) for each in values)

    def empty(self) -> bool:
        return not self._announced

    def get(self) -> Order:
        ours: Order = self._inbox.get()  # an idle rank sleeps here; a collective spins
        if self._is_rank_0:
            data = np.frombuffer(_encode(ours), np.uint8)
            self.agree(len(data))
            self.broadcast(data)
            return ours
        return _decode(self.broadcast(np.zeros(self.agree(0), np.uint8)).tobytes())


def _encode(message: Order) -> bytes:
    """Uses MessagePack and never pickle, because the link is not authenticated."""
    if isinstance(message, Cancel):
        return msgspec.msgpack.encode(_Cancel(*message))
    if isinstance(message, AnswerNow):
        return msgspec.msgpack.encode(_AnswerNow(*message))
    fields = {name: getattr(message, name) for name in _Request.__struct_fields__}
    return msgspec.msgpack.encode(_Request(**fields))


def _decode(data: bytes) -> Order:
    message = msgspec.msgpack.decode(data, type=_Request | _Cancel | _AnswerNow)
    fields = msgspec.structs.asdict(message)
    if isinstance(message, _AnswerNow):
        return AnswerNow(**fields)
    return Cancel(**fields) if isinstance(message, _Cancel) else Submit(**fields)
