"""The variables of AWS's vLLM container, where `SM_VLLM_FOO_BAR` is vLLM's flag `--foo-bar`."""

import json
import re
from collections.abc import Iterator, Mapping

PREFIX = "SM_VLLM_"
# These are the server's, and no model's settings.
_SERVERS_OWN = API_KEY, HF_TOKEN, MIDDLEWARE, PORT = tuple(
    f"{PREFIX}{name}" for name in ("API_KEY", "HF_TOKEN", "MIDDLEWARE", "PORT")
)
_ALLOWS_ADAPTER_CHANGES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

# The flags of vLLM's HTTP server. Those of its engine are passed on by name, when vLLM serves.
HINTS = (
    "host", "uvicorn_log_level", "disable_uvicorn_access_log", "disable_log_requests",
    "enable_log_requests", "enable_log_outputs", "max_log_len", "enable_request_id_headers",
    "enable_prompt_tokens_details", "disable_fastapi_docs", "api_server_count",
)  # fmt: skip
NOT_HONOURED = (
    "allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials", "root_path",
    "allowed_local_media_path", "trust_request_chat_template",
)  # fmt: skip
# Each has the values that are harmless.
CHANGE_REPLIES = {
    "response_role": ("assistant",),
    **dict.fromkeys(("config", "tool_parser_plugin", "reasoning_parser_plugin"), ()),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "tool_server"), ()),
    **dict.fromkeys(
        (
            "return_tokens_as_token_ids",
            "enable_force_include_usage",
            "exclude_tools_when_tool_choice_none",
        ),
        ("false",),
    ),
}


def variables(environ: Mapping[str, str]) -> list[str]:
    return sorted(name for name in environ if name.startswith(PREFIX))


def key_of(variable: str) -> str:
    return variable.removeprefix(PREFIX).lower()


def properties(environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yields each key, value and variable, as that container reads them.

    An empty value is a bare flag. `false` and `[]` give no flag at all, so the default stays.
    """
    for name in variables(environ):
        key, value = key_of(name), environ[name].strip() or "true"
        if name in _SERVERS_OWN or is_left_out(value) or (key, value) == ("model", "true"):
            continue
        if key.startswith("no_") and value.lower() == "true":
            key, value = key.removeprefix("no_"), "false"
        yield key, value, name


def why_adapters_are_fixed(environ: Mapping[str, str]) -> str | None:
    """That container lets callers load and unload adapters only if a variable allows it."""
    is_allowed = environ.get(_ALLOWS_ADAPTER_CHANGES, "").strip().lower() in ("1", "true")
    if is_allowed or not variables(environ):
        return None
    return f"Adapters cannot be changed while serving. Set {_ALLOWS_ADAPTER_CHANGES}=true."


def is_left_out(value: str) -> bool:
    return re.fullmatch(r"false|\[\s*\]", value.strip().lower()) is not None


def words(value: str) -> list[str]:
    """Returns a flag's arguments. Several are given as a JSON array, or as spaced JSON objects."""
    text = value.strip()
    if text.startswith("{"):
        text = "[" + re.sub(r"\}\s*\{", "},{", text) + "]"
    if not text.startswith("["):
        return [text]
    return [item if isinstance(item, str) else json.dumps(item) for item in json.loads(text)]
