"""One log format for the front and the workers, and progress for the slow parts of start-up."""

import json
import logging
import os
import re
import sys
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

_SHORTEST_SECRET = 8  # anything shorter would be found in innocent text
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]{1,512}@")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """An exception may quote anything: a token in a URL, or a caller's text with line breaks."""

    def __init__(self, as_json: bool) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        if not self._as_json:
            text = _UNPRINTABLE.sub(
                lambda c: ascii(c[0])[1:-1], hide_secrets(super().format(record))
            )
            return text.replace("\n", "\n  ")  # so that only a record can begin a line
        when = datetime.fromtimestamp(record.created, timezone.utc)
        entry = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            **(fields if isinstance(fields := getattr(record, "fields", None), dict) else {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        hidden = {k: hide_secrets(v) if isinstance(v, str) else v for k, v in entry.items()}
        return json.dumps(hidden, default=str)


def hide_secrets(text: str) -> str:
    for secret in _secrets():
        text = text.replace(secret, "(hidden)")
    return _URL_PASSWORD.sub("(hidden)@", text)


@cache
def _secrets() -> list[str]:
    values = (value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET and value[0] != "/"]


def wants_json() -> bool:
    return os.getenv(JSON_LOGS, "").strip().lower() in ("1", "true", "yes", "on")


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(wants_json()))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    for chatty in ("httpx", "httpx2", "botocore"):  # a line for each request, or each key found
        logging.getLogger(chatty).setLevel(logging.WARNING)


def progress(items: Collection[T], task: str) -> Iterator[T]:
    """Iterate, with a bar on a terminal. CloudWatch cannot redraw, so a log gets a line in 5 s."""
    if sys.stderr.isatty() and not wants_json():
        yield from tqdm(items, desc=task, leave=False)
        return
    logged_at = time.monotonic() - 4  # nothing for what takes under a second
    for done, item in enumerate(items):
        if time.monotonic() - logged_at >= 5:
            logger.info("%s: %d of %d", task, done + 1, len(items))
            logged_at = time.monotonic()
        yield item
