"""Sequence state that outlives its request: in memory, on disk, and for resuming."""
