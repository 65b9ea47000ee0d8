"""Other engines, run on the same weights and token ids. They come with the `bench` extra."""

from importlib.util import find_spec

from deltafin_pipe.readers.util.errors import InputError


def require(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise InputError(f"{module} is not installed: pip install 'deltafin-pipe[bench]'")
