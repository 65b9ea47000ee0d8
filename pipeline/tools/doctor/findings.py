"""What a check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """With "warn" a run works, but worse than it could. With "fail" it does not, or not usably."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str | None = None


def failure(check: str, error: Exception) -> Finding:
    """From one of our errors, which end in their remedy."""
    cause, _, remedy = str(error).rpartition(": ")
    return Finding(check, "fail", cause, remedy) if cause else Finding(check, "fail", remedy)
