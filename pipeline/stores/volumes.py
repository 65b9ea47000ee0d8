"""File systems that are a poor place for a store."""

import os
from pathlib import Path

import psutil

_FOREIGN = {
    "exfat": "exFAT",
    "ntfs": "NTFS",
    "fuseblk": "exFAT or NTFS",
    **dict.fromkeys(("msdos", "vfat"), "FAT, which cannot hold a file over 4 GB"),
}
_NETWORK = {"afpfs", "cifs", "davfs", "fuse.sshfs", "nfs", "nfs4", "smb3", "smbfs", "webdav"}


def volume_problem(path: Path) -> tuple[str, str] | None:
    """What is wrong with the volume that holds `path`, or would hold it, and the remedy.

    The file system's type decides. A trial would not: macOS accepts direct I/O on every type.
    """
    kind = _file_system(path)
    if kind in _FOREIGN:
        return (
            f"{path} is on a volume formatted as {_FOREIGN[kind]}, where reads may be slow and a "
            "pulled cable can lose files",
            "format it as APFS on a Mac, or as ext4 or XFS on Linux",
        )
    if kind in _NETWORK:
        return (
            f"{path} is on a network volume ({kind}), so every token waits for the network",
            "use a local SSD",
        )
    return None


def _file_system(path: Path) -> str:
    real = Path(os.path.realpath(path))
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[folder].lower() for folder in (real, *real.parents) if folder in kinds), "")
