"""`rollserve replay`: its diagnoses, and the settings that it suggests."""

import base64
import json
import struct

import pytest

from djl_python import Input
from djl_python.huggingface import HuggingFaceService
from rollserve.errors import ToolError
from rollserve.replay import printing
from rollserve.replay.target import Answer
from tests.support import encoders, tiny
from tests.support.captures import (
    CHAT,
    GREEDY,
    JSON,
    PROMPT,
    SHORT_CHAT,
    STREAM,
    as_bytes,
    causes,
    compared,
    event,
    summary_of,
    text,
    with_parameters,
)

# The suggested settings, on the built-in handler. It runs in this process, where it loads quickly.


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """Gives the `send` of a model with some lines of serving.properties. Each is loaded once."""
    llama = tiny.save("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=128)
    (llama / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    models = {"llama": llama, "bert": encoders.tiny_encoder(llama.with_name("bert"), "Model")}
    services = {}

    def serving(settings, model="llama"):
        lines = (setting.removeprefix("option.").partition("=") for setting in settings)
        properties = {"model_id": str(models[model])} | {key: value for key, _, value in lines}
        if (key := json.dumps(properties, sort_keys=True)) not in services:
            services[key] = HuggingFaceService()
            services[key].initialize(properties)

        def send(event):
            request = Input()
            request.properties["Content-Type"] = JSON
            request.content.add("data", event.request.data)
            output = services[key].inference(request)
            return Answer(output.code, bytes(output.read()))

        return send

    yield serving
    for service in services.values():
        if running := getattr(service._batch, "running", None):
            running.engine.close()


def captured_from(send, requests):
    return [event(request, send(event(request, b"")).data) for request in requests]


def profile(name):
    return f"option.reply_profile={name}"


ASYNC, DYNAMIC, TGI, VLLM = map(profile, ["async", "dynamic", "tgi", "vllm"])
COMPAT, SSE = "option.tgi_compat=true", "option.output_formatter=sse"
BY_DEFAULT = {"inputs": PROMPT, "parameters": {}}
ANY_LETTER = [*"abcdefghijklmnopqrstuvwxyz"]
STOPPED = with_parameters(stop=ANY_LETTER, return_full_text=False)
FIVE_TOKENS = 'option.override_generation_config={"max_new_tokens": 5}'


@pytest.mark.parametrize(
    ("old", "new", "requests", "expected"),
    [
        ([DYNAMIC], [], [GREEDY], {"shape", "prompt-echo"}),
        ([], [DYNAMIC], [GREEDY], {"shape", "prompt-echo"}),
        ([COMPAT], [], [GREEDY, STREAM], {"shape", "missing-field", "framing"}),
        ([], [COMPAT], [GREEDY], {"shape"}),
        ([profile("0.23")], [], [GREEDY], {"framing"}),
        ([profile("0.23")], [], [STREAM], {"missing-field"}),
        ([SSE], [], [GREEDY, STREAM], {"framing"}),
        ([], [SSE], [GREEDY], {"framing"}),
        ([ASYNC], [], [with_parameters(details=True), STREAM], {"missing-field"}),
        ([ASYNC], [], [BY_DEFAULT, GREEDY], {"sampling"}),
        ([], [ASYNC], [BY_DEFAULT], {"sampling"}),
        ([ASYNC], [], [SHORT_CHAT | {"stop": ANY_LETTER}], {"finish-reason"}),
        ([], [ASYNC], [SHORT_CHAT | {"stop": ANY_LETTER}], {"finish-reason"}),
        ([TGI], [], [STOPPED], {"shape", "stop-string"}),
        ([TGI], [], [BY_DEFAULT], {"shape", "prompt-echo", "token-limit"}),
        ([VLLM], [], [SHORT_CHAT | {"stream": True}], {"framing"}),
        (["option.served_model_name=lmi"], [], [SHORT_CHAT], {"model-name"}),
        ([FIVE_TOKENS], [], [CHAT], {"token-limit"}),
        (["option.max_model_len=64"], [], [CHAT | {"max_tokens": 80}], {"token-limit"}),
    ],
)
def test_the_suggested_settings_make_a_replay_clean(serving, old, new, requests, expected):
    events = captured_from(serving(old), requests)
    before = summary_of(events, serving(new))
    assert (before["clean"], causes(before)) == (False, expected)
    assert all(entry["settings"] for entry in before["differences"])
    after = summary_of(events, serving(new + before["settings"]))
    assert after["clean"], after["differences"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (["option.normalize=false"], [], "normalize"),
        ([], ["option.normalize=false"], "normalize"),
        ([ASYNC], [], "shape"),
    ],
)
def test_the_suggested_settings_make_embeddings_clean(serving, old, new, cause):
    events = captured_from(serving(old, "bert"), [{"inputs": "A gull"}, {"inputs": ["A", "B"]}])
    before = summary_of(events, serving(new, "bert"))
    assert causes(before) == {cause}
    assert summary_of(events, serving(new + before["settings"], "bert"))["clean"]


TEMPLATE = "option.chat_template={% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("old", "new", "request_", "cause", "key"),
    [
        ([TEMPLATE], [], SHORT_CHAT, "prompt-tokens", "option.chat_template"),
        ([], ["option.quantize=int4"], BY_DEFAULT, "text", "option.quantize"),
        ([], ["option.max_input_tokens=2"], GREEDY, "refused", "max_input_tokens"),
        (["option.max_input_tokens=2"], [], GREEDY, "status", "option.max_input_tokens"),
    ],
)
def test_advice_names_the_setting_whose_value_a_capture_lacks(
    serving, old, new, request_, cause, key
):
    events = captured_from(serving(old), [request_])
    first = summary_of(events, serving(new))["differences"][0]
    assert first["cause"] == cause
    assert key in first["advice"] + first["example"]["replayed"]
    assert summary_of(events, serving(old))["differences"] == []


def test_another_eos_token_is_an_early_stop(serving):
    request = with_parameters(details=True)
    tokens = json.loads(serving([])(event(request, b"")).data)["details"]["tokens"]
    setting = f'option.override_generation_config={{"eos_token_id": {tokens[6]["id"]}}}'
    events = captured_from(serving([setting]), [request])
    (difference,) = summary_of(events, serving([]))["differences"]
    assert difference["cause"] == "early-stop"
    assert "eos_token_id" in difference["advice"]
    assert summary_of(events, serving([setting]))["clean"]


@pytest.mark.parametrize("settings", [[], [COMPAT], [TGI], [ASYNC], [DYNAMIC], [VLLM]])
def test_a_server_does_not_differ_from_itself_when_it_samples(serving, settings):
    hot = with_parameters(do_sample=True, temperature=5.0, details=True, top_n_tokens=2)
    chat = SHORT_CHAT | {"temperature": 2, "n": 2, "logprobs": True, "top_logprobs": 2}
    completion = {"prompt": PROMPT, "logprobs": 2}
    sampled = [r | {"stream": stream} for r in (hot, chat, completion) for stream in (False, True)]
    events = captured_from(serving(settings), [*sampled, STREAM, SHORT_CHAT | {"stream": True}])
    summary = summary_of(events, serving(settings))
    assert (summary["differences"], summary["calls"]) == ([], {"shape": 6, "full": 2})


# The comparison alone.


def chat(content, reason="stop", **more):
    message = {"role": "assistant", "content": content} | more.pop("message", {})
    return {"choices": [{"message": message, "finish_reason": reason}], "model": "m"} | more


def chunks(*pieces):
    records = ({"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces)
    return b"".join(b"data: %b\n\n" % as_bytes(record) for record in records)


def packed(*floats):
    return {"data": [{"embedding": base64.b64encode(struct.pack("<2f", *floats)).decode()}]}


CALL = {"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
OTHER_ID = {"tool_calls": [CALL["tool_calls"][0] | {"id": "b"}]}
ERROR = {"error": "too long", "code": 424}
DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("request_", "old", "new", "expected"),
    [
        (GREEDY, text("a gull"), text("a tern"), {"text"}),
        (GREEDY, text(" a gull"), text("a gull"), {"white-space"}),
        (GREEDY, text("a gull</s>"), text("a gull"), {"special-token"}),
        (BY_DEFAULT, text("caf\ufffd"), text("café au lait"), {"token-limit"}),
        (with_parameters(no_repeat_ngram_size=3), text("a a"), text("a b"), {"parameter"}),
        (with_parameters(repetition_penalty=1.0), text("a a"), text("a b"), {"text"}),
        (CHAT, chat("a", id="1", created=1), chat("a", id="2", created=2), set()),
        (CHAT, chat(None, message=CALL), chat(None, message=OTHER_ID), set()),
        (CHAT, chat("", message=CALL), chat(""), {"missing-field"}),
        (CHAT, chat("", message=CALL), chat(None, message=CALL), {"missing-field"}),
        (CHAT, chat("a"), chat("a", "length"), {"finish-reason"}),
        (CHAT, chat("a", usage={"prompt_tokens": 0}), chat("a", usage={"prompt_tokens": 9}), set()),
        (CHAT, chunks("a ", "gull"), chunks("a", " g", "ull"), set()),
        (CHAT, chunks("a ", "gull"), chunks("the ", "gull"), {"text"}),
        (CHAT, chunks("a") + DONE, chunks("a"), {"framing"}),
        (CHAT, chat("a"), chunks("b"), {"framing", "text"}),
        ({}, b'{"part": "a"}\n{"part": "c"}\n', b'{"part": "b"}\n{"part": "c"}\n', {"value"}),
        ({}, {"id": "doc-1"}, {"id": "doc-2"}, {"value"}),
        ({}, {"at": "2026-01-31T12:00:00Z"}, {"at": "2026-02-01T09:30:00Z"}, set()),
        ({}, {"ok": True}, {"ok": "true"}, {"shape"}),
        ({}, {"error": 0.5}, {"error": 0.9}, {"numbers"}),
        ({}, [1000, 2000], [1000, 2001], {"value"}),
        ({}, [{"score": 0.91}], [{"score": 0.92}], set()),
        ({}, [{"score": 0.91}], [{"score": 0.95}], {"numbers"}),
        ({}, [0.03] * 1000, [0.0301] * 1000, set()),
        ({}, [0.03] * 1000, [0.035, 0.025] * 500, {"numbers"}),
        ({}, [0.6, 0.8], [0.6, float("nan")], {"numbers"}),
        ({}, [0.6, 0.8], [0.6, 0.8, 0.0], {"shape"}),
        ({}, packed(0.6, 0.8), packed(0.601, 0.8), set()),
        ({}, packed(0.6, 0.8), packed(0.8, 0.6), {"numbers"}),
        ({}, b"positive", b"negative", {"text"}),
        ({}, b"positive", {"label": "positive"}, {"framing"}),
        ({}, b"\xff\x00", b"\xff\x00", set()),
        ({}, b"\xff\x00", b"\xff\x01", {"value"}),
        (STREAM, text("a"), b'{"token": {"text": "a"}}\n' + as_bytes(ERROR), {"refused"}),
        (GREEDY, ERROR, text("a"), {"status"}),
    ],
)
def test_diagnoses(request_, old, new, expected):
    summary = compared(request_, old, new)
    assert (causes(summary), summary["clean"]) == (expected, not expected)


@pytest.mark.parametrize(("score", "expected"), [(0.905, set()), (0.5, {"numbers"})])
def test_scores_in_csv(score, expected):
    new = f"sea,{score}\n".encode()
    assert causes(compared({}, b"sea,0.9\r\n", new, reply_type="text/csv")) == expected


@pytest.mark.parametrize(
    ("request_", "form", "depth"),
    [
        ({"inputs": "p"}, text, "full"),
        ({"inputs": "p", "parameters": {"temperature": 0.7}}, text, "shape"),
        ({"inputs": "p", "parameters": {"do_sample": True, "seed": 1}}, text, "shape"),
        (with_parameters(temperature=0.7), text, "full"),
        ({"inputs": "p"}, lambda t: as_bytes(text(t)) + b"\n", "shape"),  # LMI's async mode
        (with_parameters(top_p=0.9), lambda t: b'[{"generated_text":"%b"}]' % t.encode(), "shape"),
        ({"messages": []}, chat, "shape"),
        (CHAT, chat, "full"),
        ({"question": "p"}, lambda t: {"answer": t}, "full"),
        ({"question": "p", "temperature": 1}, lambda t: {"answer": t}, "shape"),
    ],
)
def test_text_is_compared_only_where_it_was_greedy(request_, form, depth):
    summary = compared(request_, form("a"), form("b"))
    assert (summary["calls"], summary["clean"]) == ({depth: 1}, depth == "shape")


def test_a_null_is_a_note_only_if_it_always_was_null():
    answer = Answer(200, as_bytes({"a": 1, "b": 1, "new": 1}))
    events = [event({}, {"a": None, "b": None}), event({}, {"a": None, "b": 1})]
    summary = summary_of(events, lambda _: answer)
    assert [entry["field"] for entry in summary["differences"]] == ["b"]
    notes = [(entry["cause"], entry["field"], entry["count"]) for entry in summary["notes"]]
    assert notes == [("added-field", "new", 2), ("null-field", "a", 2)]


def test_failures():
    both = compared(GREEDY, ERROR, ERROR | {"error": "other words"}, 424)
    assert (both["differences"], both["clean"]) == ([], False)
    assert "Nothing was compared" in list(printing.lines(both))[-1]
    assert causes(compared(GREEDY, ERROR, {"error": "too long"}, 422)) == {"status"}
    assert causes(compared(GREEDY, text("a"), b"busy", 503)) == {"unanswered"}


def test_ignoring_one_thing_hides_no_other():
    old, new = [text(PROMPT + " at seven")], text(" at eight")
    summary = compared(GREEDY, old, new, ignore=["shape", "prompt-echo", "modle"])
    assert (causes(summary), causes(summary, "ignored")) == ({"text"}, {"shape", "prompt-echo"})
    assert summary["unused_ignores"] == ["modle"]
    old, new = ({"meta": {"ms": ms}, "items": ms} for ms in (1, 2))
    assert [e["field"] for e in compared({}, old, new, ignore=["ms"])["differences"]] == ["items"]
    assert compared({}, old, new, ignore=["meta", "items"])["clean"]


def calling(content, usd):
    call = {"function": {"name": "pay", "arguments": json.dumps({"usd": usd})}}
    return {"choices": [{"message": {"content": content, "tool_calls": [call]}}]}


SAMPLED = with_parameters(do_sample=True)
HIDDEN = {
    "an id among scores": ({}, [[5021, 0.93]], [[5090, 0.93]], []),
    "a small score beside a large": ({}, [900.5, 0.93], [900.5, 0.01], []),
    "a call beside white space": (CHAT, calling("ok\n", 10), calling("ok", 99), ["white-space"]),
    "a label beside a text": (
        GREEDY,
        {"generated_text": "a", "label": "safe"},
        {"generated_text": "b", "label": "unsafe"},
        ["generated_text"],
    ),
    "a lost text": (SAMPLED, [{"generated_text": "a"}] * 3, [{"generated_text": "a"}], []),
    "a time as the answer": (
        {},
        {"answer": "2024-01-01 10:00:00"},
        {"answer": "2025-01-01 10:00:00"},
        [],
    ),
    "a number called id": ({}, {"id": 17, "role": "nurse"}, {"id": 99, "role": "nurse"}, []),
    "a greedy line beside a sampled": (
        as_bytes(GREEDY) + b"\n" + as_bytes(SAMPLED),
        b'{"generated_text": "Paris"}\n{"generated_text": "a"}\n',
        b'{"generated_text": "London"}\n{"generated_text": "b"}\n',
        [],
    ),
}


@pytest.mark.parametrize("case", HIDDEN)
def test_a_real_difference_is_never_clean(case):
    request, old, new, ignore = HIDDEN[case]
    assert not compared(request, old, new, ignore=ignore)["clean"]
    assert compared(request, old, old, ignore=ignore)["clean"]


def test_only_an_excerpt_is_shown():
    old, new = (f"SECRET{'.' * 99}{word}\x1b[2J{'.' * 99}SECRET" for word in ("gull", "tern"))
    summary = compared({"inputs": "SECRET"}, text(old), text(new))
    assert summary["differences"][0]["example"]["parts_at"] == 105
    for shown in json.dumps(summary), "\n".join(printing.lines(summary)):
        assert ("..gull" in shown, "SECRET" in shown, "\x1b" in shown) == (True, False, False)


def test_a_server_that_goes_away_leaves_a_report_that_is_not_clean():
    answers = [Answer(200, as_bytes(text("a")))]

    def send(_):
        if not answers:
            raise ToolError("Nothing answers.")
        return answers.pop()

    summary = summary_of([event(GREEDY, text("a"))] * 3, send)
    assert (summary["calls"], summary["clean"]) == ({"full": 1}, False)
    assert summary["stopped"] == "Nothing answers."
