"""The log format of the front and the workers, and progress lines for slow start-up work."""

import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator
from datetime import datetime, timezone
from functools import cache
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)
T = TypeVar("T")

JSON_LOGS = "ROLLSERVE_JSON_LOGS"  # a variable, so that workers and their ranks inherit it
SECRET_NAME = re.compile(r"token(?!s|izer)|secret|password|credential|key$", re.IGNORECASE)

_LEVEL = "SAGEMAKER_CONTAINER_LOG_LEVEL"
_PROGRESS_SECONDS = 5
_SHORTEST_SECRET = 8  # anything shorter would be found in innocent text
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]{1,512}@")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Formats a record as text or JSON, with secrets hidden and control characters escaped.

    An exception may quote anything: a token in a URL, or a caller's text with line breaks.
    """

    def __init__(self, as_json: bool) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        if not self._as_json:
            text = hide_secrets(super().format(record))
            text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
            return text.replace("\n", "\n  ")  # so that only a record can begin a line
        when = datetime.fromtimestamp(record.created, timezone.utc)
        entry = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
        }
        fields = getattr(record, "fields", None)
        if isinstance(fields, dict):
            entry |= fields
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        hidden = {k: hide_secrets(v) if isinstance(v, str) else v for k, v in entry.items()}
        return json.dumps(hidden, default=str)


def hide_secrets(text: str) -> str:
    """Masks the values of secret environment variables, and passwords in URLs."""
    for secret in _secrets():
        text = text.replace(secret, "(hidden)")
    return _URL_PASSWORD.sub("(hidden)@", text)


@cache
def _secrets() -> list[str]:
    values = (value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET and value[0] != "/"]


def wants_json() -> bool:
    return os.getenv(JSON_LOGS, "").strip().lower() in ("1", "true", "yes", "on")


def log_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(wants_json()))
    return handler


def configure_logging() -> None:
    logging.basicConfig(level=logging.INFO, handlers=[log_handler()])
    if level := os.getenv(_LEVEL, "").strip().upper():
        try:
            logging.getLogger().setLevel(int(level) if level.isdigit() else level)
        except ValueError:
            logger.warning("%s=%s is no level. Use a number, or the likes of INFO.", _LEVEL, level)
    logging.captureWarnings(True)
    for chatty in ("httpx", "httpx2", "botocore"):  # they log each request, or each key found
        logging.getLogger(chatty).setLevel(logging.WARNING)


class ProgressLog:
    """Logs a slow task's progress, at most one line in five seconds. Any thread may call it."""

    def __init__(self, first_after: float = _PROGRESS_SECONDS) -> None:
        self._due = time.monotonic() + first_after
        self._lock = threading.Lock()

    def update(self, message: str) -> None:
        with self._lock:
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _PROGRESS_SECONDS
                logger.info("%s", message)


def progress(items: Collection[T], task: str) -> Iterator[T]:
    """Iterates with a bar on a terminal, and else with log lines, as CloudWatch cannot redraw."""
    if sys.stderr.isatty() and not wants_json():
        yield from tqdm(items, desc=task, leave=False)
        return
    log = ProgressLog(first_after=1)
    for number, item in enumerate(items, 1):
        log.update(f"{task}: {number} of {len(items)}")
        yield item
