"""Kimi K3 and K3.1, which are published without a template. Their messages are nested tags."""

from deltafin_pipe.text.formats.k3.format import MODEL_TYPES, K3Format

__all__ = ["MODEL_TYPES", "K3Format"]
