"""Checkpoint formats, placement, the ring and the reader process."""
