"""Puts each tool result after its call. Most formats write no ids, so only order pairs them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from deltafin_pipe.text.messages import Message

NO_RESULT = "[This call has returned no result.]"

_Slot = tuple[int, int]  # A call: its message's place, and its own place in that message.


def paired(
    messages: Sequence[Message], awaits_reply: bool, stands_alone: Callable[[Message], bool]
) -> list[Message]:
    """The messages, with exactly one result for each call, in the calls' order, right after them.

    A result without a call becomes a user's message, unless `stands_alone` says that the format can
    write it. The last message's calls stay unanswered, unless the prompt `awaits_reply`.
    """
    results = _match(messages)
    moved, ordered = set(results.values()), []
    for place, message in enumerate(messages):
        if place in moved:
            continue
        is_stray = message.role == "tool" and not stands_alone(message)
        ordered.append(_as_users(message) if is_stray else message)
        for number, call in enumerate(message.calls):
            if (found := results.get((place, number))) is not None:
                result = messages[found]
            elif awaits_reply or place < len(messages) - 1:
                result = Message(message.field, "tool", (NO_RESULT,))
            else:
                continue
            is_sure = call.id and result.call_id == call.id
            tool = call.name if is_sure else result.name or call.name
            ordered.append(replace(result, answers=tool, call_id=call.id))
    return ordered


def _match(messages: Sequence[Message]) -> dict[_Slot, int]:
    """The place of each call's result. Ids may repeat, so a result takes the nearest open call."""
    slots: defaultdict[str, list[_Slot]] = defaultdict(list)
    for place, message in enumerate(messages):
        for number, call in enumerate(message.calls):
            slots[call.id].append((place, number))
    results: dict[_Slot, int] = {}
    unknown: list[tuple[int, int]] = []
    turn = 0
    for place, message in enumerate(messages):
        turn = place if message.role == "assistant" else turn
        if message.role != "tool":
            continue
        if not (message.call_id and message.call_id in slots):
            unknown.append((turn, place))
        elif free := slots[message.call_id]:
            slot = min(free, key=lambda slot: (slot[0] > place, abs(slot[0] - place)))
            free.remove(slot)
            results[slot] = place
    # Without a known id, results answer the last turn's calls in order.
    for turn, place in unknown:
        free = [(turn, n) for n in range(len(messages[turn].calls)) if (turn, n) not in results]
        if free:
            results[free[0]] = place
    return results


def _as_users(result: Message) -> Message:
    source = f"the tool {result.name}" if result.name else "a tool"
    return Message(result.field, "user", (f"A result from {source}:\n", *result.parts))
