"""Explains why two generated texts differ."""

import re
from collections.abc import Iterator
from typing import Any

from rollserve.replay.causes import Finding, parting
from rollserve.replay.replies import lookup
from rollserve.replay.request import Request

_SPECIAL_TOKENS = re.compile(r"(\s*(<[^<>\s]+>|\[[A-Z/]+\]))+")
_REASON = ("choices.finish_reason", "details.finish_reason")
# Parameters that change a greedy text and that a backend of LMI drops, with their neutral values.
_OFTEN_DROPPED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "bad_words_ids": [],
}
_COUNT = ("usage.completion_tokens", "details.generated_tokens")


class TextComparison:
    """Compares the texts of two replies to one request."""

    def __init__(self, request: Request, old: Any, new: Any, profile: tuple[str, ...]) -> None:
        """`old` and `new` are the whole replies. `profile` would give the old one's profile."""
        self._request, self._old, self._new, self._profile = request, old, new, profile

    def compare(self, field: str, old: str, new: str, is_greedy: bool) -> Iterator[Finding]:
        if old == new:
            return
        # A sampled text can begin like its prompt by chance, so another profile must explain it.
        if is_greedy or self._profile:
            for prompt in sorted(self._request.prompts, key=len, reverse=True):
                if old.startswith(prompt) != new.startswith(prompt):
                    yield parting("prompt-echo", field, old, new, self._profile)
                    old, new = old.removeprefix(prompt), new.removeprefix(prompt)
                    break
        if is_greedy and old != new:
            cause, settings = self._diagnose(old, new)
            if cause == "text" and (parameter := self._often_dropped()):
                cause, field = "parameter", parameter
            yield parting(cause, field, old, new, settings)

    def _often_dropped(self) -> str | None:
        neutral = _OFTEN_DROPPED.items()
        return next((name for name, n in neutral if self._request.get(name) not in (None, n)), None)

    def _diagnose(self, old: str, new: str) -> tuple[str, tuple[str, ...]]:
        shorter, longer = sorted((old, new), key=len)
        is_prefix, rest = longer.startswith(shorter), longer[len(shorter) :]
        if is_prefix and rest in self._request.stop_strings:
            return "stop-string", self._profile
        if is_prefix and _SPECIAL_TOKENS.fullmatch(rest):
            return "special-token", ()
        # A limit can cut a character in two, which leaves a replacement character.
        if longer.startswith(shorter.rstrip("\ufffd")):
            is_old_shorter = shorter is old
            if self._met_servers_limit(self._old if is_old_shorter else self._new):
                return "token-limit", self._old_limit() if is_old_shorter else self._profile
            is_prefix = True
        if old.strip() == new.strip():
            return "white-space", ()
        return "early-stop" if is_prefix else "text", ()

    def _met_servers_limit(self, reply: Any) -> bool:
        """Whether a reply was cut by the server's default or its context, as far as it shows."""
        reason, count = lookup(reply, *_REASON), lookup(reply, *_COUNT)
        limit = self._request.token_limit
        if limit is None:
            return reason in ("length", None)
        return reason == "length" and isinstance(count, int) and count < limit

    def _old_limit(self) -> tuple[str, ...]:
        """Returns the setting that cuts a reply where the captured one was cut."""
        count, total = (lookup(self._old, f"usage.{n}_tokens") for n in ("completion", "total"))
        if not (count and total) or lookup(self._old, "choices.message") is None:
            return self._profile
        # A chat with no limit could have met either. Contexts are powers of two or thousands.
        is_round = isinstance(total, int) and (total % 512 == 0 or total % 1000 == 0)
        if self._request.token_limit or is_round:
            return (f"option.max_model_len={total}",)
        return (f'option.override_generation_config={{"max_new_tokens": {count}}}',)
