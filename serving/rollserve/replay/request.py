"""Reads what a captured request asks for: its prompts, its limits, and whether it is greedy."""

from dataclasses import dataclass
from typing import Any

from rollserve.replay.capture import Payload
from rollserve.replay.replies import parse_reply

_LIMITS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_length")
_STOPS = ("stop", "stop_sequences", "stop_strings", "stop_sequence")


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]  # empty unless it is a JSON object

    @classmethod
    def each_in(cls, payload: Payload) -> list["Request"]:
        """Returns the one request in a body, or those on the lines of a JSON Lines body."""
        parsed = parse_reply(payload.data)
        if parsed.framing == "text":  # a bare prompt
            return [cls({"inputs": parsed.value})]
        bodies = parsed.value if parsed.is_stream else [parsed.value]
        return [cls(body if isinstance(body, dict) else {}) for body in bodies]

    def get(self, *names: str) -> Any:
        """Returns the first of these fields that is set, in `parameters` or beside it."""
        inner = self.body.get("parameters")
        places = (inner if isinstance(inner, dict) else {}, self.body)
        values = (place.get(name) for name in names for place in places)
        return next((value for value in values if value is not None), None)

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def manages_session(self) -> bool:
        return self.body.get("requestType") in ("NEW_SESSION", "CLOSE")

    @property
    def prompts(self) -> list[str]:
        return _strings(self.get("inputs", "prompt"))

    @property
    def stop_strings(self) -> list[str]:
        return [stop for name in _STOPS for stop in _strings(self.get(name))]

    @property
    def token_limit(self) -> int | None:
        limit = self.get(*_LIMITS)
        return limit if isinstance(limit, int) else None

    def is_greedy(self, api: str | None) -> bool:
        """Whether the text is the same every time, by the defaults of `api`.

        `api` is a reply profile, `openai`, or None for a handler or task of which we know nothing.
        A seed does not count, since each server has its own random numbers.
        """
        do_sample, temperature = self.get("do_sample"), self.get("temperature")
        if temperature == 0 or self.get("top_k") == 1:
            return True
        if api == "openai" or do_sample in (True, "true", "True"):
            return False
        if api == "tgi":  # where any of these turns sampling on, whatever `do_sample` says
            narrowed = self.get("top_k", "top_p", "typical_p") is not None
            return "parameters" in self.body and temperature in (None, 1) and not narrowed
        if do_sample is not None or api == "dynamic":
            return True
        return api != "async" and temperature is None


def _strings(value: Any) -> list[str]:
    return [v for v in (value if isinstance(value, list) else [value]) if v and isinstance(v, str)]
