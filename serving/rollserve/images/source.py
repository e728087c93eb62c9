"""Gets an image's bytes from a data URL, or from a host that the settings list."""

import base64
import time
from collections.abc import Collection

import urllib3
from urllib3.util import parse_url

from rollserve.errors import RequestError

MAX_IMAGE_BYTES = 20 << 20
_FETCH_SECONDS = 10
_SEND_DATA = "Send it as data:image/...;base64,..."


def read_image(url: str, allowed_hosts: Collection[str]) -> bytes:
    """Raises RequestError, whose message completes a sentence that begins with the image's name."""
    data = _from_data_url(url) if url[:5].lower() == "data:" else _fetch(url, allowed_hosts)
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"has over {MAX_IMAGE_BYTES >> 20} MiB. Send a smaller one")
    return data


def _from_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        try:  # which passes over line breaks, and takes URL-safe letters and a lack of padding
            return base64.urlsafe_b64decode(payload + "==")
        except ValueError:
            pass
    raise RequestError(f"is not in base64. {_SEND_DATA}")


def _fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    """Follows no redirect, which could lead to any other host."""
    try:
        parts = parse_url(url)  # as the request will parse it
        if parts.scheme not in ("http", "https") or parts.host not in allowed_hosts:
            raise RequestError(
                f"is not on a host that option.allowed_media_domains lists. {_SEND_DATA}"
            )
        deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
        with (
            urllib3.PoolManager(timeout=_FETCH_SECONDS, retries=False) as pool,
            pool.request("GET", url, redirect=False, preload_content=False) as response,
        ):
            if response.status != 200:
                raise RequestError(f"was answered with status {response.status}. {_SEND_DATA}")
            while len(data) <= MAX_IMAGE_BYTES and (piece := response.read1(1 << 16, False)):
                data += piece
                if time.monotonic() > deadline:
                    raise RequestError(f"took over {_FETCH_SECONDS} s to fetch. {_SEND_DATA}")
        return bytes(data)
    except urllib3.exceptions.HTTPError as error:
        raise RequestError(f"cannot be fetched ({type(error).__name__}). {_SEND_DATA}") from None
