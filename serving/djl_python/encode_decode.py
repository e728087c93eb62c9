"""Decodes request bodies and encodes replies, by content type."""

import csv
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollserve.messages import Input, Output
from rollserve.messages.input import media_type

_CSV_HEADERS = {"inputs", "question", "context"}


def decode(
    inputs: Input,
    content_type: str | None,
    key: str | None = None,
    require_csv_headers: bool = True,
) -> Any:
    """Returns a JSON body as it is parsed, and any other as `{"inputs": value}`."""
    kind = media_type(content_type)
    if not (kind or inputs.get_as_bytes(key)):
        return {"inputs": ""}
    if not kind or kind == "application/json":
        return inputs.get_as_json(key)
    value: Any
    if kind == "text/csv":
        value = _read_csv(inputs, key, require_csv_headers)
    elif kind == "text/plain":
        value = [inputs.get_as_string(key)]
    elif kind.startswith("image/"):
        value = inputs.get_as_image(key)
    elif kind.startswith("tensor/") or kind == "application/x-npy":
        value = inputs.get_as_numpy(key)
    elif kind == "application/x-www-form-urlencoded":
        value = inputs.get_as_string(key)
    else:
        value = inputs.get_as_bytes(key)
    return {"inputs": value}


def encode(
    outputs: Output, prediction: Any, content_type: str | None, key: str | None = None
) -> None:
    """Adds a prediction to `outputs`, as `content_type` if we can write that, or else as JSON.

    `content_type` is usually the request's Accept header.
    """
    kind = media_type(content_type)
    if kind == "text/csv":
        outputs.add(encode_csv(prediction), key)
    elif kind == "tensor/npz":
        outputs.add_as_npz(prediction, key)
    elif kind.startswith("tensor/"):
        kind = "tensor/ndlist"
        outputs.add_as_numpy(prediction, key)
    elif kind == "text/plain" and isinstance(prediction, str):
        outputs.add(prediction, key)
    else:
        kind = "application/json"
        outputs.add_as_json(prediction, key)
    outputs.add_property("Content-Type", kind)


def _read_csv(inputs: Input, key: str | None, require_headers: bool) -> list[Any]:
    text = inputs.get_as_string(key).removeprefix("\ufeff")
    rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
    if rows and _CSV_HEADERS.intersection(rows[0]):
        return inputs._csv_inputs(key)
    if require_headers:
        raise ValueError("The CSV needs a header row, with an `inputs` or a `question` column.")
    return rows


def decode_csv(inputs: Input, require_headers: bool = True) -> Any:
    """Returns `{"inputs": rows}` of a CSV with a header, or else the array of one with numbers."""
    if require_headers:
        return {"inputs": _read_csv(inputs, None, require_headers)}
    rows = _read_csv(inputs, None, require_headers)
    try:
        return np.array(rows, dtype=float).squeeze()
    except (TypeError, ValueError):
        raise ValueError("CSV contains non-numeric data, or rows of different lengths.") from None


def encode_csv(content: Any) -> str:
    """Returns rows as CSV. Dicts get a header."""
    rows = content.tolist() if hasattr(content, "tolist") else content
    rows = list(rows) if isinstance(rows, list | tuple | Iterator) else [rows]
    text = io.StringIO()
    if rows and isinstance(rows[0], dict):
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    else:
        csv.writer(text).writerows(row if isinstance(row, list | tuple) else [row] for row in rows)
    return text.getvalue()
