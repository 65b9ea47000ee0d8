"""Running requests: which sequences share a pass, their drafts, and their tokens."""
