"""Checkpoints with Kimi K3's shapes and seeded random weights."""
