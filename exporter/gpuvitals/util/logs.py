"""Log lines on stderr, as logfmt or JSON. Modules log through `logging.getLogger(__name__)`."""

import json
import logging
import time
import traceback

from gpuvitals.util.text import printable

_MAX_MESSAGE = 2000
_REPEAT_AFTER = 3600.0


class _Formatter(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._as_json = style == "json"

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        fields = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower().replace("warning", "warn"),
            "source": record.name.removeprefix("gpuvitals."),
            "msg": printable(record.getMessage(), _MAX_MESSAGE),
        }
        for key, value in getattr(record, "fields", {}).items():  # From `extra={"fields": ...}`.
            if value:
                fields[key] = printable(value)
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields)
        return " ".join(f"{key}={_logfmt_value(value)}" for key, value in fields.items())


def _logfmt_value(value: str) -> str:
    bare = value and value.isprintable() and not any(char in value for char in ' "=\\')
    return value if bare else json.dumps(value, ensure_ascii=False)


class FailureLog:
    """Logs each kind of failure when it is new, and then once an hour."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._due: dict[object, float] = {}

    def note(self, message: str, error: Exception | None = None) -> None:
        """The kind is the error's type and line, since its text may differ every time."""
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        place = [(frame.f_code.co_filename, line) for frame, line in frames][-1:]
        kind, now = (message, type(error), *place), time.monotonic()
        if now >= self._due.get(kind, now):
            self._due[kind] = now + _REPEAT_AFTER
            self._log.error("%s; repeats are logged once an hour", message, exc_info=error)


def configure(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
