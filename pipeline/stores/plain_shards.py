"""Checking plain shards: against the Hub's SHA-256, or else against the page sums that we kept."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from deltafin_pipe.checkpoint import hub
from deltafin_pipe.checkpoint.model import checkpoint_root, has_weights
from deltafin_pipe.checkpoint.summing import in_parallel, mismatch, read_whole, recorded_download
from deltafin_pipe.readers.formats import deltafin
from deltafin_pipe.readers.formats.shards import shard_files
from deltafin_pipe.readers.store import shard_sums
from deltafin_pipe.stores.faults import Fault, Verification
from deltafin_pipe.util.errors import InputError, ModelError
from deltafin_pipe.util.progress import OnProgress

_DECAYED = (
    "no longer matches its page sums, though its modification time is the same: restore it, or "
    "`touch` it if it is right"
)


class NoHashesError(InputError):
    """There was nothing to compare a folder's weights with."""


def shard_folders(name: str | None, drives: Sequence[Path]) -> list[Path]:
    """The `drives`, each of which must hold shards, or else the folder of the model `name`."""
    for drive in drives:
        if not has_weights(drive):
            raise InputError(
                f"drive {drive} has no store and no shards: check that it is mounted, or fill it "
                "with `deltafin-pipe place`"
            )
    if drives or name is None:
        return list(drives)
    if not (root := checkpoint_root(name)) or not has_weights(root):
        raise InputError(
            f"no stores or shards of {name} were found: give the MODEL that was placed, or its "
            "drives with --drive"
        )
    return [root]


def verify_shards(name: str | None, folder: Path, result: Verification, report: OnProgress) -> None:
    """Files that have no page sums get them, unless they are found to be damaged."""
    shards = shard_files(folder)
    paths, published = shards or deltafin.weight_files(folder), _published(name, folder, shards)
    unchecked: list[Path] = []

    def examine(path: Path, go_on: Callable[[int], bool]) -> str | None:
        try:
            reading = read_whole(path, path.name in published, go_on)
        except OSError as error:
            return f"cannot be read ({error.strerror}): check the drive"
        if not reading:
            return None
        if expected := published.get(path.name):
            result.hashes[path.name] = {"sha256": reading.sha256, "published": expected}
            with suppress(ModelError):
                if reading.sha256 == expected or recorded_download(path):
                    reading.keep()
            repo = name if name and hub.is_hub_id(name) else "REPO"
            return None if reading.sha256 == expected else mismatch(repo, path)
        if (sums := shard_sums.load(path, reading.stat)) is None:
            unchecked.append(path)
            reading.keep()
        return None if sums in (None, reading.sums) else _DECAYED

    for path, problem in zip(paths, in_parallel(examine, paths, report), strict=True):
        if problem:
            result.findings.append(Fault(str(path.parent), path.name, problem, kind="shard"))
    result.bytes_checked += sum(path.stat().st_size for path in {*paths} - {*unchecked})
    result.hashes = dict(sorted(result.hashes.items()))
    if unchecked and result.ok:
        hint = f"; for the Hub's hashes, run `deltafin-pipe verify OWNER/NAME --drive {folder}`"
        raise NoHashesError(
            f"{min(unchecked)} had no sums and no recorded hash: it has page sums now, which "
            f"will show any later damage{hint if shards else ''}"
        )


def _published(name: str | None, folder: Path, paths: Sequence[Path]) -> dict[str, str]:
    """The published SHA-256 of each shard that has one: as recorded, or else from the Hub."""
    hashes = {path.name: found.sha256 for path in paths if (found := recorded_download(path))}
    unknown = [path.name for path in paths if path.name not in hashes]
    if unknown and name and hub.is_hub_id(name):
        from deltafin_pipe.stores.remote import Repository

        revision = folder.name if folder.parent.name == "snapshots" else None
        with closing(Repository(name, revision)) as repository:
            for shard in unknown:
                if shard not in repository.files or not (digest := repository.sha256(shard)):
                    raise InputError(f"the Hub has no hash for {shard} of {name}: check the name")
                hashes[shard] = digest
    return hashes
