"""Log lines on stderr, as logfmt or JSON. Modules log through `logging.getLogger(__name__)`."""

import json
import logging
import time

from gpuvitals.util.text import printable

_MAX_MESSAGE = 2000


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


def configure(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
