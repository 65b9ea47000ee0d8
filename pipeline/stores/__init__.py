"""Writing and checking stores: the work behind `place`, `pull` and `verify`."""
