"""From a body's bytes to the protocol that it is in."""

import json
from typing import Any

from rollserve.errors import RequestError
from rollserve.protocols.base import Exchange
from rollserve.protocols.completions import CompletionExchange
from rollserve.protocols.lmi import LmiExchange

_EXAMPLE = '{"inputs": "Hello"}'


def read_body(data: bytes | bytearray, is_text: bool) -> dict[str, Any]:
    try:
        text = data.decode(json.detect_encoding(data))
        if is_text and not text.lstrip().startswith("{"):
            return {"inputs": text}
        body = json.loads(text)
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not UTF-8, at byte {error.start}. Encode it so") from None
    except (ValueError, RecursionError) as error:
        several = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        remedy = "Send JSON Lines as application/jsonlines" if several else f"Send, say, {_EXAMPLE}"
        raise RequestError(f"The body is not JSON: {error}. {remedy}") from None
    if not isinstance(body, dict):
        raise RequestError(f"The body should be a JSON object, such as {_EXAMPLE}")
    return body


def protocol_of(route: str, body: dict[str, Any]) -> type[Exchange]:
    openai = route == "/v1/completions" or ("prompt" in body and body.get("inputs") is None)
    return CompletionExchange if openai else LmiExchange
