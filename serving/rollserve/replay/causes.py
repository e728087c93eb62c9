"""The causes of a difference, what to do about each, and how much of a reply is shown."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollserve.api_formats import encodable

_EXCERPT = 60  # characters. Prompts and replies are private, and reports get passed around
_BEFORE_PARTING = 20


class Cause(NamedTuple):
    title: str
    advice: str = ""  # for when the replies do not show which setting would do
    is_note: bool = False


_HANDLER = "No setting is known for it. An output formatter in model.py can change any reply."
# In the order in which to mend them: an early one often brings later ones with it.
CAUSES = {
    "unreadable": Cause(
        "a line of the capture cannot be read", "Download the file again, or ignore this cause."
    ),
    "unanswered": Cause(
        "the server was busy, loading or too slow",
        "Wait until /ping passes, or lower --concurrency.",
    ),
    "refused": Cause(
        "the server refuses or fails a request", "Its message names the field or the setting."
    ),
    "status": Cause(
        "a request that failed now succeeds, or has another status",
        "If callers count on a limit, see option.max_input_tokens. Statuses follow the profile.",
    ),
    "framing": Cause("the reply is framed in another way", _HANDLER),
    "shape": Cause("a value has another type or length", _HANDLER),
    "missing-field": Cause(
        "a field is missing or null",
        "For tool_calls or reasoning, see option.tool_call_parser and option.reasoning_parser. "
        "An output formatter in model.py can add any other.",
    ),
    "sampling": Cause("by default one server samples and the other is greedy"),
    "prompt-echo": Cause(
        "only one text begins with the prompt", "Send return_full_text in the request."
    ),
    "model-name": Cause("the model has another name"),
    "prompt-tokens": Cause(
        "the prompt has another number of tokens",
        "Set option.chat_template to the old server's template, or option.tokenizer to its "
        "tokenizer. POST /chat_tokenize shows the prompt.",
    ),
    "token-limit": Cause(
        "one text was cut by a limit that the request did not set",
        "Send max_new_tokens or max_tokens. Else see option.max_model_len, and max_new_tokens in "
        "option.override_generation_config, which chats and the dynamic profile obey.",
    ),
    "stop-string": Cause(
        "only one text ends with the stop string", "Send include_stop_str_in_output in the request."
    ),
    "special-token": Cause(
        "only one text ends with the name of a special token",
        "No setting changes this. Check that callers do not look for it.",
    ),
    "white-space": Cause("the texts differ only in white space at their ends", _HANDLER),
    "early-stop": Cause(
        "one text stops where the other goes on",
        "The servers may end on different tokens: add an eos_token_id with "
        "option.override_generation_config. A near tie with the EOS token has the same effect.",
    ),
    "parameter": Cause(
        "greedy texts part, in a request with a penalty or a ban",
        "Some of LMI's backends drop these parameters, and rollserve obeys them. To keep the old "
        "texts, stop sending the parameter. If the old server obeyed it, see the cause `text`.",
    ),
    "text": Cause(
        "greedy texts part midway",
        "Compare the checkpoint and its revision, option.quantize, option.dtype and "
        "option.generation_config with the old server's. If few texts part, and late, it may be "
        "rounding: 16-bit arithmetic on other hardware can flip a near tie, and no setting "
        "undoes that.",
    ),
    "finish-reason": Cause("the same text has another finish reason", _HANDLER),
    "normalize": Cause("embeddings have the same direction and another length"),
    "numbers": Cause(
        "numbers differ by more than the tolerance",
        "Compare the checkpoint, option.quantize and option.dtype with the old server's. For "
        "16-bit rounding, raise --tolerance.",
    ),
    "value": Cause(
        "a field has another value", "If it changes from call to call, ignore that field."
    ),
    "added-field": Cause("a field is new", is_note=True),
    "null-field": Cause("a field that never had a value is filled in or left out", is_note=True),
}


@dataclass(frozen=True)
class Finding:
    """One way in which a reply differs from its capture."""

    cause: str
    field: str  # a dotted path without list indices, or empty for the whole reply
    captured: str
    replayed: str
    settings: tuple[str, ...] = ()  # the lines of serving.properties that would remove it
    parts_at: int | None = None  # the number of characters that two texts have in common


def excerpt(value: Any, length: int = _EXCERPT) -> str:
    """Returns the start of a value as JSON, which also escapes a terminal's control characters."""
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    text = encodable(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= length else text[:length] + "..."


def parting(cause: str, field: str, old: str, new: str, settings: tuple[str, ...] = ()) -> Finding:
    """Returns a finding that shows two texts around the place where they part."""
    unequal = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    common = next(unequal, min(len(old), len(new)))
    start = max(0, common - _BEFORE_PARTING)
    captured, replayed = (("..." if start else "") + excerpt(text[start:]) for text in (old, new))
    return Finding(cause, field, captured, replayed, settings, common)
