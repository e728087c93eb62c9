"""Tells from a reply which reply profile and formatter wrote it."""

import re

from rollserve.replay.replies import Reply, generated_texts, lookup
from rollserve.replay.request import Request

PROFILE = "option.reply_profile"
_TGI_COMPAT, _FORMATTER = "option.tgi_compat", "option.output_formatter"
_FORMATTERS = {"JSON": "json", "JSON Lines": "jsonlines", "server-sent events": "sse"}
_DEFAULTS = {_TGI_COMPAT: "false", _FORMATTER: "none"}
_TGI_FINGERPRINT = re.compile(r"\d+\.\d+\.\d+.*-(native|sha-\w+)")


def settings_behind(request: Request, reply: Reply) -> dict[str, str]:
    """Returns the settings that give a reply like this one. It is empty if the reply is unknown."""
    if lookup(reply.value, "choices") is not None:
        return {PROFILE: _openai_profile(reply)}
    if not request.prompts or isinstance(reply.value, str) or not generated_texts(reply.value):
        return {}
    profile = _stream_profile(reply) if reply.is_stream else _document_profile(request, reply)
    if profile not in ("rolling", "tgi_compat"):
        return {PROFILE: profile} if profile else {}
    streamed = "sse" if profile == "tgi_compat" else "jsonlines"
    formatter = _FORMATTERS.get(reply.framing)
    is_usual = request.get("output_formatter") or formatter == (
        streamed if request.streams else "json"
    )
    return {
        PROFILE: "rolling",
        _TGI_COMPAT: str(profile == "tgi_compat").lower(),
        _FORMATTER: formatter if formatter and not is_usual else "none",
    }


def settings_to_change(wanted: dict[str, str], present: dict[str, str]) -> tuple[str, ...]:
    """Returns the lines of serving.properties that turn one set of settings into the other."""
    present = _DEFAULTS | present
    return tuple(f"{key}={value}" for key, value in wanted.items() if present.get(key) != value)


def api_of(reply: Reply, settings: dict[str, str]) -> str | None:
    """Returns whose sampling defaults applied, as `Request.is_greedy` names them."""
    is_responses = lookup(reply.value, "object", "response.object") == "response"
    is_messages = lookup(reply.value, "type") in ("message", "message_start")
    if is_responses or is_messages or lookup(reply.value, "choices") is not None:
        return "openai"  # Anthropic's API samples by default too
    return settings.get(PROFILE)


def _openai_profile(reply: Reply) -> str:
    if _TGI_FINGERPRINT.fullmatch(str(lookup(reply.value, "system_fingerprint"))):
        return "tgi"
    if reply.framing == "server-sent events":
        return "vllm"
    reason = lookup(reply.value, "choices.finish_reason")
    if reason in ("eos_token", "stop_sequence") or lookup(reply.value, "model") is None:
        return "rolling"
    if reply.is_stream:
        return "async" if reason == "stop" else "rolling"
    return "async" if reply.data.endswith(b"\n") else "vllm"


def _stream_profile(reply: Reply) -> str | None:
    if lookup(reply.value, "outputs") is not None:
        return "0.23"
    if not isinstance(token := lookup(reply.value, "token"), dict):
        return None
    if "logprob" not in token:
        return "rolling"
    if "index" not in reply.value:
        return "tgi_compat"
    return "async" if reply.framing == "JSON Lines" else "tgi"


def _document_profile(request: Request, reply: Reply) -> str | None:
    """Goes by white space too, since each of these servers has its own JSON writer."""
    is_spaced = b'"generated_text": ' in reply.data
    if not isinstance(reply.value, list):
        if "generated_text" not in reply.value or not is_spaced:
            return None  # a handler's own
        return "async" if reply.data.endswith(b"}\n") else "rolling"
    if reply.data.startswith(b"[\n"):
        return "dynamic"
    if isinstance(request.get("inputs"), list):
        return "dynamic" if not is_spaced else "async" if reply.data.endswith(b"\n") else "rolling"
    return "tgi_compat" if is_spaced else "tgi"
