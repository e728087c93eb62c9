"""Reads a body as JSON, within limits, and picks the API handler for it."""

import json
import re
from collections.abc import Sized
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

from rollserve.api_formats import Profile
from rollserve.call_context import handler_lock_released
from rollserve.errors import RequestError
from rollserve.protocols.base import ApiHandler
from rollserve.protocols.chat import ChatHandler, OldTgiChatHandler
from rollserve.protocols.completions import CompletionHandler
from rollserve.protocols.lmi import LmiHandler
from rollserve.protocols.lmi_profiles import AsyncHandler, DynamicHandler, OutputsHandler
from rollserve.protocols.messages import CountTokensHandler, MessagesHandler
from rollserve.protocols.responses import ResponsesHandler
from rollserve.protocols.tgi import TgiHandler, TokenizeHandler

MAX_DEPTH = 128
MAX_VALUES = 2_000_000

_QUICK_BYTES = 16 << 10  # a body that takes less to parse than a thread to start
_DEEPER = {"[": 1, "{": 1, "]": -1, "}": -1}
_EXAMPLE = '{"inputs": "Hello"}'

_FOR_INPUTS: dict[Profile, type[ApiHandler]] = {
    "rolling": LmiHandler,
    "0.23": OutputsHandler,
    "dynamic": DynamicHandler,
    "async": AsyncHandler,
    "tgi": TgiHandler,
    "vllm": LmiHandler,  # which that container lacks, and `rollserve invoke` needs
}
_FOR_ROUTE: dict[str, type[ApiHandler]] = {
    "/v1/completions": CompletionHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/messages": MessagesHandler,
    "/v1/messages/count_tokens": CountTokensHandler,
    "/tokenize": TokenizeHandler,
    "/chat_tokenize": TokenizeHandler,
}
# The field that decides, where a body has several.
_ORDER = {
    "async": ("prompt", "inputs", "messages"),
    "tgi": ("inputs", "messages", "prompt"),
    "vllm": ("messages", "prompt", "inputs"),
}
_USUAL_ORDER = ("messages", "inputs", "prompt")


def parsing(data: Sized) -> AbstractContextManager[None]:
    """Lets other calls go ahead while a large body is parsed."""
    return handler_lock_released() if len(data) > _QUICK_BYTES else nullcontext()


def read_json(data: bytes | bytearray, is_text: bool) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        if is_text and not text.lstrip().startswith("{"):
            return {"inputs": text}
        _check_size(text)
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not UTF-8, at byte {error.start}. Encode it so") from None
    except ValueError as error:
        several = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        remedy = "Send JSON Lines as application/jsonlines" if several else f"Send, say, {_EXAMPLE}"
        raise RequestError(f"The body is not JSON: {error}. {remedy}") from None


def _check_size(text: str) -> None:
    """Refuses a huge or deep body unparsed: parsing takes 50 bytes a value, and holds the GIL."""
    if len(text) <= MAX_VALUES and text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * MAX_VALUES)
    frame = "".join(pieces[::2])  # all that is not in a string
    if len(pieces) > 4 * MAX_VALUES or sum(map(frame.count, ",[{")) > MAX_VALUES:
        raise RequestError(f"The body should have at most {MAX_VALUES} values. Send it in parts")
    brackets = re.sub(r"[^][{}]+", "", frame)[: 2 * MAX_VALUES]
    if max(accumulate(map(_DEEPER.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise RequestError(f"The body is nested too deeply: over {MAX_DEPTH} levels. Flatten it")


def read_body(data: bytes | bytearray, is_text: bool) -> dict[str, Any]:
    if not isinstance(body := read_json(data, is_text), dict):
        raise RequestError(f"The body should be a JSON object, such as {_EXAMPLE}")
    return body


def protocol_of(route: str, profile: Profile, body: dict[str, Any]) -> type[ApiHandler]:
    if route == "/v1/chat/completions":
        return OldTgiChatHandler if OldTgiChatHandler.sent(body) else ChatHandler
    if route != "/invocations":
        return _FOR_ROUTE.get(route, TgiHandler)
    given = (field for field in _ORDER.get(profile, _USUAL_ORDER) if body.get(field) is not None)
    for_field: dict[str, type[ApiHandler]] = {"messages": ChatHandler, "prompt": CompletionHandler}
    missing = "messages" if profile == "vllm" else "inputs"  # which the error will ask for
    return for_field.get(next(given, missing), _FOR_INPUTS[profile])
