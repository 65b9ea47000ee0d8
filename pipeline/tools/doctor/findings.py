"""What a check found."""

from typing import Any, Literal, NamedTuple

REPORT = "do not trust this backend here, and report it with the output of `doctor --json`"


class Finding(NamedTuple):
    """With "warn" a run works, but worse than it could. With "fail" it does not, or not usably."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None
    figures: dict[str, Any] | None = None  # for `--json` alone


def failure(check: str, error: Exception) -> Finding:
    """From one of our errors, which end in their remedy, or from a file's."""
    if isinstance(error, OSError):
        detail = f"cannot use {error.filename or 'a file'} ({error.strerror})"
        return Finding(check, "fail", detail, "check its drive and permissions")
    cause, _, remedy = str(error).rpartition(": ")
    return Finding(check, "fail", cause, remedy) if cause else Finding(check, "fail", remedy)
