"""What a check found."""

from typing import Any, Literal, NamedTuple

REPORT = "do not trust this backend here, and report it with the output of `doctor --json`"


class Finding(NamedTuple):
    """A run works despite a "warn", but worse than it could. A "fail" makes a run unusable."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None
    figures: dict[str, Any] | None = None  # for `--json` alone


def failure(check: str, error: Exception) -> Finding:
    """A failed check, from an OSError or from one of our errors, which read "cause: remedy"."""
    if isinstance(error, OSError):
        detail = f"cannot use {error.filename or 'a file'} ({error.strerror})"
        return Finding(check, "fail", detail, "check its drive and permissions")
    cause, _, remedy = str(error).rpartition(": ")
    return Finding(check, "fail", cause, remedy) if cause else Finding(check, "fail", remedy)
