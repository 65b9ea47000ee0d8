"""Writing and checking stores: the work behind `place`, `pull`, `verify` and `remove`."""
