"""One log format for the front and the workers, and progress for the slow parts of start-up."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)
T = TypeVar("T")


def configure_logging() -> None:
    logging.basicConfig(
        level=logging.INFO,
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    for chatty in ("httpx", "httpx2", "botocore"):  # a line for each request, or each key found
        logging.getLogger(chatty).setLevel(logging.WARNING)


def progress(items: Collection[T], task: str) -> Iterator[T]:
    """Iterate, with a bar on a terminal. CloudWatch cannot redraw, so a log gets a line in 5 s."""
    if sys.stderr.isatty():
        yield from tqdm(items, desc=task, leave=False)
        return
    logged_at = time.monotonic() - 4  # nothing for what takes under a second
    for done, item in enumerate(items):
        if time.monotonic() - logged_at >= 5:
            logger.info("%s: %d of %d", task, done + 1, len(items))
            logged_at = time.monotonic()
        yield item
