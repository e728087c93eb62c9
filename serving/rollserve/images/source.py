"""Gets an image's bytes from a data URL, or from a host that the settings list."""

import base64
import http.client
import socket
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from urllib.parse import SplitResult, quote, urlsplit

from rollserve.call_context import parse_slot_released
from rollserve.errors import RequestError

MAX_IMAGE_BYTES = 20 << 20
FETCH_SECONDS = 10  # for all of a prompt's images together
_SEND_DATA = "Send it as data:image/...;base64,..."
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


def read_image(url: str, allowed_hosts: Collection[str], deadline: float) -> bytes:
    """Raises RequestError, whose message completes a sentence that begins with the image's name."""
    is_data = url[:5].lower() == "data:"
    data = _from_data_url(url) if is_data else _from_host(url, allowed_hosts, deadline)
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"has over {MAX_IMAGE_BYTES >> 20} MiB. Send a smaller one")
    return data


def _from_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        with suppress(ValueError):  # this takes line breaks, either alphabet, and no padding
            return base64.urlsafe_b64decode(payload + "==")
    raise RequestError(f"is not in base64. {_SEND_DATA}")


def _from_host(url: str, allowed_hosts: Collection[str], deadline: float) -> bytes:
    try:
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS:
            raise RequestError(f"has no data or HTTP URL. {_SEND_DATA}")
        if parts.hostname not in allowed_hosts:
            raise RequestError(
                f"is not on a host that option.allowed_media_domains lists. {_SEND_DATA}"
            )
        with parse_slot_released():
            data = _fetch(parts, max(deadline - time.monotonic(), 0.001))
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        if time.monotonic() < deadline:
            raise RequestError(f"cannot be fetched: {type(error).__name__}. {_SEND_DATA}") from None
    if time.monotonic() >= deadline:
        raise RequestError(f"was not fetched within {FETCH_SECONDS} s. {_SEND_DATA}")
    return data


def _fetch(parts: SplitResult, seconds: float) -> bytes:
    """Follows no redirect, which could lead to any other host."""
    connection = _CONNECTIONS[parts.scheme](parts.hostname or "", parts.port, timeout=seconds)
    with closing(connection):
        connection.connect()
        # A timeout is for each read, and a host may send its reply a byte at a time.
        timer = threading.Timer(seconds, _shut, [connection.sock])
        timer.start()
        try:
            target = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
            connection.request("GET", quote(target, safe="%/?:@!$&'()*+,;="))
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RequestError(f"was answered with status {response.status}. {_SEND_DATA}")
                return bytes(response.read(MAX_IMAGE_BYTES + 1))
        finally:
            timer.cancel()


def _shut(connected: socket.socket) -> None:
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
