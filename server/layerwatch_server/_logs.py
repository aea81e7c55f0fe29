"""One line for each event, with its facts as named fields. Users' text is always quoted."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, Literal

Format = Literal["text", "json"]
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    """Writes a log record and its extra fields as one line of text or JSON."""

    def __init__(self, form: Format) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        facts: dict[str, Any] = {k: v for k, v in vars(record).items() if k not in _STANDARD}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._form == "json":
            event = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
            return json.dumps(event | facts | ({"exception": trace} if trace else {}), default=str)
        fields = (f"{name}={json.dumps(value, default=str)}" for name, value in facts.items())
        line = " ".join([time, record.levelname, record.getMessage(), *fields])
        return f"{line}\n{trace}" if trace else line


def configure(form: Format) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(form))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    # It would log each request's address, and a destination's is a secret.
    logging.getLogger("httpx").setLevel(logging.WARNING)
