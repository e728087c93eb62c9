import json
from typing import Any

from rollserve.messages.pair_list import PairList, body_of

# The property in which the front names the route that a request came by.
ROUTE = "x-rollserve-route"


class Input:
    """A request: its headers as properties, its query parameters and body as content.

    A handler's first call is the warm-up, with no content and the settings as properties.
    """

    def __init__(self) -> None:
        self.function_name: str | None = None
        self.properties: dict[str, str] = {}
        self.content = PairList()

    def get_function_name(self) -> str | None:
        return self.function_name

    def get_properties(self) -> dict[str, str]:
        return self.properties

    def get_property(self, key: str) -> str | None:
        """The property of this name in any case, or None."""
        matches = (value for name, value in self.properties.items() if name.lower() == key.lower())
        return self.properties.get(key, next(matches, None))

    def get_content(self) -> PairList:
        return self.content

    def is_empty(self) -> bool:
        """True for the warm-up call alone: an empty HTTP body is still an entry."""
        return self.content.is_empty()

    def contains_key(self, key: str) -> bool:
        return key in self.content.keys

    def get_as_bytes(self, key: str | None = None) -> bytearray | None:
        if self.is_empty():
            return None
        if key is not None and not self.contains_key(key):
            raise KeyError(f"the request has no entry {key!r}, only {self.content.keys}")
        value = body_of(self.content) if key is None else self.content.get(key)
        return bytearray(value.encode() if isinstance(value, str) else value)

    def get_as_string(self, key: str | None = None) -> str:
        return (self.get_as_bytes(key) or b"").decode()

    def get_as_json(self, key: str | None = None) -> Any:
        return json.loads(self.get_as_bytes(key) or b"")

    def get_data(self, key: str | None = None) -> Any:
        """Parsed JSON, a string or bytes, according to the content type."""
        content_type = (self.get_property("Content-Type") or "").lower()
        if content_type.startswith("application/json"):
            return self.get_as_json(key)
        if content_type.startswith("text/"):
            return self.get_as_string(key)
        return self.get_as_bytes(key)

    # A handler is called with one request at a time, which DJL does not wrap as a batch either.

    def is_batch(self) -> bool:
        return False

    def get_batch_size(self) -> int:
        return 1

    def get_batches(self) -> list["Input"]:
        return [self]
