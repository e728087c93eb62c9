"""Identifies a request's caller from its fields, to scope which cached prefixes it may share."""

import hashlib
import json
from collections.abc import Iterable
from itertools import product
from typing import Any

from rollserve.engine.cache.block_pool import NO_SALT, CacheSalt
from rollserve.protocols.base import ApiHandler

IDENTITY_FIELDS = ("cache_salt", "user", "safety_identifier", "session_id")


def _identity_in(bodies: Iterable[dict[str, Any]]) -> dict[str, list[str]]:
    """Returns each identity field's distinct values, from the top level and from `parameters`.

    None replaces another, or a caller could undo what a gateway wrote in the other place.
    """
    names: dict[str, list[str]] = {}
    for body in bodies:
        inner = body["parameters"] if isinstance(body.get("parameters"), dict) else {}
        for fields, name in product((inner, body), IDENTITY_FIELDS):
            if fields.get(name) not in (None, ""):
                value = json.dumps(fields[name], sort_keys=True, default=repr)
                if value not in names.setdefault(name, []):
                    names[name].append(value)
        # The Messages API's name for a caller.
        if isinstance(metadata := body.get("metadata"), dict) and metadata.get("user_id"):
            names.setdefault("user", []).append(json.dumps(metadata["user_id"], default=repr))
    return names


def identity_in(body: dict[str, Any]) -> dict[str, str]:
    """Returns top-level fields that keep a body's callers apart, for a body that replaces it."""
    return {name: ",".join(values) for name, values in _identity_in([body]).items()}


def cache_salt(
    handler: ApiHandler, bodies: Iterable[dict[str, Any]], session: str | None
) -> CacheSalt:
    """Returns the salt for a request's prefix-cache keys, from its body as sent and as formatted.

    Requests share KV blocks only if their identity fields and session are all the same. The
    exception is the application's part of the prompt, which all share unless `cache_salt` is given.
    """
    names, session = _identity_in(bodies), session or None
    if not (names or session):
        return NO_SALT
    owner = hashlib.sha256(json.dumps([names, session], sort_keys=True).encode())
    num_shared = 0 if "cache_salt" in names else handler.num_shared_tokens()
    return CacheSalt(owner.digest(), num_shared)
