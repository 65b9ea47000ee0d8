"""Models named by their Hugging Face id."""

import re
from pathlib import Path

from deltafin_pipe.readers.util.durable import free_bytes
from deltafin_pipe.readers.util.errors import ModelError
from deltafin_pipe.readers.util.units import format_size

DEMO_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL_FILES = ["*.json", "*.jinja", "tiktoken.model"]
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and not Path(name).exists()


def cached(repo: str, revision: str | None = None) -> Path | None:
    """The snapshot already in the Hub's cache, found without the network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def has_tokenizer(snapshot: Path) -> bool:
    return any((snapshot / name).exists() for name in ("tokenizer.json", "tiktoken.model"))


def download(repo: str, patterns: list[str]) -> Path:
    """Fetch matching files into the Hub's cache, with its progress bar. It resumes."""
    from huggingface_hub import constants, snapshot_download

    try:
        files = snapshot_download(repo, allow_patterns=patterns, dry_run=True)
        needed = sum(file.file_size or 0 for file in files if file.will_download)
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := free_bytes(cache)):
            raise ModelError(
                f"{repo} needs {format_size(needed)}, and {cache} has {format_size(free)} free: "
                f"spread it over your drives with `deltafin-pipe pull {repo} --drive ...`"
            )
        return Path(snapshot_download(repo, allow_patterns=patterns))
    except ModelError:
        raise
    except Exception as error:  # the client raises its own, its HTTP library's and the system's
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(
            f"{repo} is not a folder, and downloading it failed ({cause}): check the name, "
            "the network and HF_TOKEN"
        ) from None
