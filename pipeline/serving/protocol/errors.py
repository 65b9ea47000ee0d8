"""Errors in OpenAI's shape."""

from typing import Any

from deltafin_pipe.readers.util.errors import DeltafinError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(DeltafinError):
    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def bad_field(name: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(f"{name} {problem}", code=code, param=name)
