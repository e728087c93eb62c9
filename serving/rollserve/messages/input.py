"""DJL's `Input`: the request that a handler receives."""

import csv
import io
import json
import re
from typing import Any

from rollserve.messages.pair_list import PairList, body_of

# The property in which the front names the route that a request came by.
ROUTE = "x-rollserve-route"
ADAPTER = "X-Amzn-SageMaker-Adapter-Identifier"
SESSION = "X-Amzn-SageMaker-Session-Id"

# How the entries and properties of a batch's requests are named.
BATCHED = re.compile(r"batch_(\d{1,9})[._](.*)", re.DOTALL)


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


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

    @property
    def _media_type(self) -> str:
        return media_type(self.get_property("Content-Type"))

    def get_content(self) -> PairList:
        return self.content

    def is_empty(self) -> bool:
        """Whether this is the warm-up call. An empty HTTP body still counts as an entry."""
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

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        text = self.get_as_string(key).removeprefix("\ufeff")
        return list(csv.DictReader(io.StringIO(text, newline="")))

    def _csv_inputs(self, key: str | None = None) -> list[Any]:
        """Returns the `inputs` column if there is one, and otherwise the rows."""
        rows = self.get_as_csv(key)
        for number, row in enumerate(rows, 1):
            if None in row:
                raise ValueError(f"row {number} has more fields than the header. Quote its commas")
        return [row.get("inputs", row) for row in rows]

    def get_as_image(self, key: str | None = None) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.get_as_bytes(key) or b""))

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        """The arrays of an NDList, an .npz or an .npy."""
        from rollserve.messages.arrays import from_nd_list  # the front has no need of NumPy

        return from_nd_list(self.get_as_bytes(key) or b"")

    get_as_npz = get_as_numpy

    def get_data(self, key: str | None = None) -> Any:
        """Decodes the body by its content type. An unknown type gives the bytes."""
        readers = {
            "application/json": self.get_as_json,
            "text/": self.get_as_string,
            "image/": self.get_as_image,
            "tensor/n": self.get_as_numpy,
        }
        for prefix, read in readers.items():
            if self._media_type.startswith(prefix):
                return read(key)
        return self.get_as_bytes(key)

    def is_batch(self) -> bool:
        """Whether this holds several requests. A single request is not wrapped as a batch."""
        return "batch_size" in self.properties

    def get_batch_size(self) -> int:
        return int(self.properties.get("batch_size", 1))

    def get_batches(self) -> list["Input"]:
        if not self.is_batch():
            return [self]
        children = [Input() for _ in range(self.get_batch_size())]
        shared = {k: v for k, v in self.properties.items() if not k.startswith("batch_")}
        for child in children:
            child.function_name = self.function_name
            child.properties = dict(shared)
        for name, value in self.properties.items():
            if batched := BATCHED.fullmatch(name):
                children[int(batched[1])].properties[batched[2]] = value
        for key, entry in zip(self.content.keys, self.content.values, strict=True):
            if batched := BATCHED.fullmatch(key or ""):
                children[int(batched[1])].content.add(batched[2], entry)
        return children
