"""Prompt lookup: find a sequence's last tokens earlier in it, and draft what followed them."""

from collections.abc import Sequence

import numpy as np

LONGEST_MATCH = 32  # a longer match predicts no better


class Lookup:
    """Searches one sequence, which may only grow."""

    def __init__(self) -> None:
        self._ids = np.empty(0, np.int32)

    def find(self, tokens: Sequence[int], count: int) -> tuple[int, list[int]]:
        """The length of the longest match, and the `count` tokens after its latest occurrence."""
        ids = self._ids = np.append(self._ids, np.array(tokens[len(self._ids) :], np.int32))
        ends, length = np.flatnonzero(ids[:-1] == ids[-1]), 1
        if not len(ends):
            return 0, []
        while length < LONGEST_MATCH:
            longer = ends[ends >= length]
            longer = longer[ids[longer - length] == ids[-1 - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        # A match close to the end means that the text is periodic, so the copy repeats.
        return length, np.resize(ids[ends[-1] + 1 :][:count], count).tolist()
