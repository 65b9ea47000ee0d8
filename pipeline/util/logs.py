"""Logging, the same in every process: to standard error, as plain lines or as JSON."""

import sys
from collections.abc import MutableMapping
from typing import Any, Literal, NamedTuple, get_args

from deltafin_pipe.util.terminal import escape_controls

Level = Literal["debug", "info", "warning", "error"]
LEVELS = get_args(Level)


class LogSettings(NamedTuple):
    level: Level = "warning"
    json: bool = False


class _Log:
    """Passes events to structlog, which is imported only when there is something to log.

    structlog's global configuration is left to the program that embeds deltafin-pipe.
    """

    def __init__(self) -> None:
        self.settings = LogSettings()
        self.process = "main"

    def debug(self, event: str, **fields: Any) -> None:
        self._emit("debug", event, fields)

    def info(self, event: str, **fields: Any) -> None:
        self._emit("info", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._emit("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self._emit("error", event, fields)

    def report(self, event: str, **fields: Any) -> None:
        """Information that the user asked for, whatever the level. Only JSON has the fields."""
        self._write("info", event, fields if self.settings.json else {})

    def _emit(self, level: str, event: str, fields: dict[str, Any]) -> None:
        if LEVELS.index(level) >= LEVELS.index(self.settings.level):
            self._write(level, event, fields)

    def _write(self, level: str, event: str, fields: dict[str, Any]) -> None:
        import structlog

        steps: list[Any] = [structlog.processors.add_log_level]
        if self.settings.json:
            stamp = structlog.processors.TimeStamper(fmt="iso")
            steps += [stamp, structlog.processors.JSONRenderer(default=str)]
        else:
            steps.append(_plain)
        logger = structlog.wrap_logger(structlog.WriteLogger(sys.stderr), steps)
        getattr(logger.bind(process=self.process, **fields), level)(event)


def _plain(_logger: object, _method: str, event: MutableMapping[str, Any]) -> str:
    line = f"{event.pop('level')}: {event.pop('event')}"
    if log.settings.level in ("debug", "info"):
        line = " ".join([line, *(f"{key}={value}" for key, value in event.items())])
    return escape_controls(line, sys.stderr)


log = _Log()
