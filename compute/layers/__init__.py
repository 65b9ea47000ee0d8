"""The layers that model families are composed of. Each declares its own weights and state."""
