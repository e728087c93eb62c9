"""Compares two replies field by field: their types always, and their values where those repeat."""

import base64
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollserve.replay.causes import Finding, excerpt, parting

# These change from call to call, or with the state of the cache.
_VOLATILE = {
    "created", "created_at", "completed_at", "timestamp", "request_id", "requestId", "call_id",
    "item_id", "system_fingerprint", "seed", "cached_tokens",
}  # fmt: skip
_BESIDE_AN_ID = {"object", "choices", "function", "role", "call_id"}  # a token's id is a result
_UUID_OR_TIME = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.:+Z-]*", re.I
)
_NAMES_AN_ID_OR_TIME = re.compile(
    r"(?<![a-zA-Z])(id|uuid|time|timestamp|at)$|[a-z](Id|ID|Time|At)$"
)
_FOLLOWS_THE_TEXT = re.compile(r"^(details|usage|token|top_tokens)\b|logprobs|_reason$|token_ids$")
_SHORTEST_EMBEDDING = 32
# Whether a reply has these depends on what was generated.
_WITH_THE_TEXT = {
    "special_token", "special", "tool_calls", "reasoning", "reasoning_content", "content",
    "stop_reason", "top_logprobs", "bytes",
}  # fmt: skip
_PROMPT_COUNTS = ("usage.prompt_tokens", "usage.input_tokens", "details.input_length")
_TOKEN_IDS = ("token.id", "tokens.id")
_FIXED_BY_THE_REQUEST = ("model", "object", "choices.message.role", "details.inputs")
_SET_BY_THE_PROFILE = ("details", "token", "index", "generated_text", "outputs")
_LMI_REASONS = {"eos_token", "stop_sequence"}
_ABSENT = object()


@dataclass(frozen=True)
class FieldComparison:
    is_greedy: bool  # if so, values should be the same
    same_text: bool  # and if so, those too that follow from the text
    is_stream: bool  # whose records may be more or fewer
    tolerance: float
    profile: tuple[str, ...]  # the settings that would give the captured reply's profile
    text_fields: frozenset[str]  # whose values are compared elsewhere

    def compare(self, old: Any, new: Any, field: str = "") -> Iterator[Finding]:
        if field in self.text_fields and isinstance(old, str) and isinstance(new, str):
            return
        if field.endswith("embedding"):
            old, new = _decoded(old), _decoded(new)
        if old is _ABSENT:
            yield Finding("added-field", field, "absent", excerpt(new))
        elif new is _ABSENT or new is None or old is None:
            yield from self._empty(old, new, field)
        elif _kind(old) != _kind(new):
            yield from self._other_type(old, new, field)
        elif isinstance(old, dict):
            yield from self._objects(old, new, field)
        elif isinstance(old, list):
            yield from self._lists(old, new, field)
        elif old != new:
            yield from self._values(old, new, field)

    def _repeats(self, field: str) -> bool:
        """Whether a field should have the same value in both replies."""
        return self.is_greedy and (self.same_text or not _FOLLOWS_THE_TEXT.search(field))

    def _empty(self, old: Any, new: Any, field: str) -> Iterator[Finding]:
        shown = excerpt(old), "absent" if new is _ABSENT else excerpt(new)
        if old is new or (not self._repeats(field) and field.rpartition(".")[2] in _WITH_THE_TEXT):
            return
        if _is_empty(old):
            # Only a value in the place of none can turn out to be a difference.
            is_filled = self._repeats(field) and new is not _ABSENT and not _is_empty(new)
            yield Finding("filled" if is_filled else "null-field", field, *shown)
        else:
            settings = self.profile if field.partition(".")[0] in _SET_BY_THE_PROFILE else ()
            yield Finding("missing-field", field, *shown, settings)

    def _other_type(self, old: Any, new: Any, field: str) -> Iterator[Finding]:
        shown = (f"{_kind(value)}, {excerpt(value, 40)}" for value in (old, new))
        yield Finding("shape", field, next(shown), next(shown), self.profile)
        if isinstance(old, list) and len(old) == 1:
            yield from self.compare(old[0], new, field)
        elif isinstance(new, list) and len(new) == 1:
            yield from self.compare(old, new[0], field)

    def _objects(self, old: dict[str, Any], new: dict[str, Any], field: str) -> Iterator[Finding]:
        for key in old | new:
            values = old.get(key, _ABSENT), new.get(key, _ABSENT)
            is_id = key == "id" and isinstance(values[0], str) and _BESIDE_AN_ID & old.keys()
            is_volatile = key in _VOLATILE or is_id
            if not is_volatile or _ABSENT in values:
                yield from self.compare(*values, f"{field}.{key}" if field else key)

    def _lists(self, old: list[Any], new: list[Any], field: str) -> Iterator[Finding]:
        if field.endswith("top_logprobs") and not self.same_text:
            return  # in completions, its keys are tokens
        for outer, inner, profile in ((old, new, "async"), (new, old, "rolling")):
            if _is_vector(inner) and len(outer) == 1 and _is_vector(outer[0]):
                # One text's embedding, which LMI's async mode alone puts in a list.
                settings = () if field else (f"option.reply_profile={profile}",)
                yield Finding("shape", field, excerpt(old, 40), excerpt(new, 40), settings)
                old, new = (outer[0], new) if outer is old else (old, outer[0])
                break
        is_per_input = field in ("choices", "outputs") or not (field or self.is_stream)
        if len(old) != len(new) and (self._repeats(field) or is_per_input):
            yield Finding("shape", field, f"{len(old)} items", f"{len(new)} items")
        elif _is_vector(old) and _is_vector(new):
            yield from self._vectors(old, new, field)
        else:
            for pair in zip(old, new, strict=False):
                yield from self.compare(*pair, field)

    def _vectors(self, old: list[float], new: list[float], field: str) -> Iterator[Finding]:
        if not self._repeats(field) or self._are_close(old, new):
            return
        lengths = [math.hypot(*vector) for vector in (old, new)]
        shown = [
            f"length {n:.4g}, {excerpt(v, 40)}" for n, v in zip(lengths, (old, new), strict=True)
        ]
        is_unit = [abs(length - 1) <= self.tolerance for length in lengths]
        may_be_scaled = len(old) > 2 and all(lengths) and is_unit[0] != is_unit[1]
        if may_be_scaled and self._are_close(
            [x / lengths[0] for x in old], [x / lengths[1] for x in new]
        ):
            setting = f"option.normalize={str(is_unit[0]).lower()}"
            yield Finding("normalize", field, shown[0], shown[1], (setting,))
        else:
            yield Finding("numbers", field, shown[0], shown[1])

    def _values(self, old: Any, new: Any, field: str) -> Iterator[Finding]:
        shown = excerpt(old), excerpt(new)
        if (old == 0 and field in _PROMPT_COUNTS) or (old == -1 and field.endswith(_TOKEN_IDS)):
            yield Finding("null-field", field, *shown)  # as LMI's scheduler writes "unknown"
        elif field == "model":
            yield Finding("model-name", field, *shown, (f"option.served_model_name={old}",))
        elif field in _PROMPT_COUNTS:
            yield Finding("prompt-tokens", field, *shown)
        elif field.endswith("finish_reason"):
            is_renamed = "stop" in (old, new) and bool({old, new} & _LMI_REASONS)
            if is_renamed or self.same_text:
                yield Finding("finish-reason", field, *shown, self.profile if is_renamed else ())
        elif not (self._repeats(field) or field in _FIXED_BY_THE_REQUEST):
            return
        elif isinstance(old, float) or isinstance(new, float):
            if not self._are_close([old], [new]):
                yield Finding("numbers", field, *shown)
        elif isinstance(old, str):
            is_volatile = _UUID_OR_TIME.fullmatch(old) and _UUID_OR_TIME.fullmatch(new)
            if not (is_volatile and _NAMES_AN_ID_OR_TIME.search(field)):
                yield parting("value", field, old, new)
        elif field != "usage.total_tokens":  # which only repeats the other two
            yield Finding("value", field, *shown)

    def _are_close(self, old: list[float], new: list[float]) -> bool:
        """Whether the distance is within the tolerance, relative to lengths above 1."""
        if str(old) == str(new):  # even if they hold NaN or infinity
            return True
        if 1 < len(old) < _SHORTEST_EMBEDDING:  # or a large score would excuse a small one
            return all(self._are_close([a], [b]) for a, b in zip(old, new, strict=True))
        distance = math.dist(old, new)
        scale = max(1, math.hypot(*old), math.hypot(*new))
        return math.isfinite(distance) and distance <= self.tolerance * scale


def filled_fields(value: Any, field: str = "") -> set[str]:
    """Returns the fields that have a value anywhere in a reply."""
    found = set() if _is_empty(value) else {field}
    if isinstance(value, dict):
        for key, inner in value.items():
            found |= filled_fields(inner, f"{field}.{key}" if field else key)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                found |= filled_fields(item, field)
    return found


def _is_empty(value: Any) -> bool:
    return value is None or value in ([], {})


def _is_vector(values: Any) -> bool:
    """Whether a value is a list of measurements. Integers are ids, though 0.0 may be written 0."""
    if not (isinstance(values, list) and float in map(type, values)):
        return False
    return all(type(value) is float or value in (0, 1, -1) for value in values)


def _kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", bytes: "bytes"}
    return names.get(type(value), "a number")


def _decoded(embedding: Any) -> Any:
    """Returns the floats of an embedding that OpenAI's API sent as base64."""
    if not isinstance(embedding, str):
        return embedding
    try:
        return np.frombuffer(base64.b64decode(embedding, validate=True), "<f4").tolist()
    except ValueError:
        return embedding
