"""A hit in the prefix cache can be timed, so it must not tell one caller what another sent."""

from itertools import count

import pytest

from tests.support import tiny
from tests.support.sabotage import chatty_folder
from tests.support.server import Server, model_folder

NUMBERS = count()
SESSION = "X-Amzn-SageMaker-Session-Id"
TOOLS = [{"function": {"name": "sail", "description": "Leaves the harbour"}}] * 9


def secret():
    return f"{next(NUMBERS)} is the PIN. {tiny.TEXT}"


def cached_tokens(server, body, route="/v1/completions", headers=None):
    """Asked of the engine itself, whose metrics come late."""
    before = server.post("cached").json()
    reply = server.http.post(route, json=body | {"max_tokens": 1}, headers=headers)
    assert reply.status_code == 200, reply.text
    return server.post("cached").json() - before


HANDLER = """
    from djl_python import Output, huggingface
    from djl_python.input_parser import input_formatter
    from rollserve.ipc.stats import monitor

    @input_formatter
    def drop_names(payload):
        return {"inputs": payload["text"]} if "text" in payload else payload

    def handle(inputs):
        if not inputs.is_empty() and inputs.get_as_json() == "cached":
            return Output().add(sum(engine.stats().cached_tokens for engine in monitor.engines))
        return huggingface.handle(inputs)
"""


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = chatty_folder(model, tmp_path_factory.mktemp("salted"))
    with Server(model_folder(folder, "option.enable_stateful_sessions=true", HANDLER)) as server:
        yield server


@pytest.mark.parametrize(
    "field", ["cache_salt", "user", "safety_identifier", "session_id", SESSION]
)
@pytest.mark.parametrize(
    ("route", "key", "is_nested"),
    [
        ("/v1/completions", "prompt", False),
        ("/invocations", "inputs", False),
        ("/invocations", "inputs", True),
        ("/generate", "inputs", True),
        ("/invocations", "text", False),
    ],
)
def test_a_caller_that_is_named_shares_only_with_itself(server, field, route, key, is_nested):
    prompt = secret()

    def hits(name):
        names = {field: name} if name else {}
        body = {key: prompt, "parameters": {"max_new_tokens": 1}}
        if field != SESSION:
            (body["parameters"] if is_nested else body).update(names)
        return cached_tokens(server, body, route, names if field == SESSION else None) > 0

    ann, bob = (server.open_session() if field == SESSION else name for name in ("ann", "bob"))
    order = [ann, bob, None, ann, None]
    assert list(map(hits, order)) == [False, False, False, True, True]


def test_a_name_at_the_top_does_not_undo_one_in_parameters(server):
    prompt = secret()

    def hits(name):
        body = {"inputs": prompt, "user": "all", "parameters": {"max_new_tokens": 1, "user": name}}
        return cached_tokens(server, body, "/invocations") > 0

    assert list(map(hits, ["ann", "bob", "ann"])) == [False, False, True]


def test_a_chat_shares_its_system_message_and_tools_and_nothing_after_them(server, model):
    system = {"role": "system", "content": secret()}
    messages = [system, {"role": "user", "content": secret()}]

    def hits(**names):
        body = {"messages": messages, "tools": TOOLS, "tool_choice": "none"} | names
        return cached_tokens(server, body, "/v1/chat/completions")

    def length(messages):
        body = {"messages": messages, "tools": TOOLS, "add_generation_prompt": False}
        return len(server.post(body, "/chat_tokenize").json()["tokenize_response"])

    public = length([system, {"role": "user", "content": ""}])
    assert hits(user="ann") == 0
    assert public - 18 < hits(user="bob") == hits() <= public
    assert hits(user="ann") > length(messages) - 16
    assert hits(user="ann", cache_salt="pepper") == 0
