"""Whatever comes in, the answer is a result or one of our own errors. `make fuzz` tries more."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.config.sources import Configuration
from rollserve.errors import RequestError, StartupError
from rollserve.messages import arrays, forms, records
from rollserve.messages.output import CAUSE
from rollserve.protocols import parse
from rollserve.sagemaker import stream
from tests.faults.bodies import BODIES
from tests.support.openapi import records_of
from tests.support.proving import ask, responder_for
from tests.support.sabotage import chatty_folder
from tests.support.server import Server

EFFORT = int(os.getenv("FUZZ_EFFORT", 1))
thorough = settings(max_examples=100 * EFFORT)

TEXTS = st.text(st.characters(), max_size=12) | st.sampled_from(
    ["\ud800", "</s>", "{{", "\\", '"[{']
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 9) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def damaged(draw, *wholes):
    """A good sample with a few pieces replaced, which gets further than noise would."""
    data = bytes(draw(st.sampled_from(wholes)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 6)) :]
    return data


def places(value):
    """Each container within a value, with each of its keys."""
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


@thorough
@given(st.sampled_from(list(BODIES.values())), st.data())
def test_a_body_with_any_one_value_changed(started, sample, data):
    route, body = sample[0], json.loads(json.dumps(sample[1]))
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = data.draw(VALUES)
    reply = ask(responder_for(started), json.dumps(body), route)
    assert reply.status_code in (200, 400, 404, 422, 424)
    assert reply.headers.get(CAUSE) in (None, "bad_request", "grammar")
    assert records_of(reply)


@thorough
@given(
    damaged(json.dumps(BODIES["a tool"][1]).encode(), '{"inputs": "é"}'.encode("utf-16")),
    st.booleans(),
)
def test_bodies(data, is_text):
    with contextlib.suppress(RequestError):
        assert isinstance(parse.read_body(data, is_text), dict)


@thorough
@given(VALUES, st.integers(parse.MAX_DEPTH - 6, parse.MAX_DEPTH + 1))
def test_depth_is_measured_outside_strings(value, wrappers):
    def depth(value):
        members = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, members), default=0) if isinstance(value, dict | list) else 0

    data = ("[" * wrappers + json.dumps(value) + "]" * wrappers).encode()
    too_deep = wrappers + depth(value) > parse.MAX_DEPTH
    with pytest.raises(RequestError, match="nested") if too_deep else contextlib.nullcontext():
        parse.read_json(data, is_text=False)


def test_a_body_may_have_many_values_and_not_too_many():
    assert len(parse.read_json(json.dumps([0] * (parse.MAX_VALUES - 1)).encode(), False)) > 10**6
    assert parse.read_json(json.dumps(text := "[,{" * parse.MAX_VALUES).encode(), False) == text
    with pytest.raises(RequestError, match="at most 2000000 values"):
        parse.read_json(json.dumps([0] * (parse.MAX_VALUES + 1)).encode(), False)


PROPERTIES = r"""option.dtype=fp16 # x
job_queue_size: 5\
  0
option.time_budget='1e1'
max_request_size=\u0039MB"""


@thorough
@given(damaged(PROPERTIES.encode(), PROPERTIES.encode("utf-16")))
def test_properties_files(tmp_path_factory, data):
    (folder := tmp_path_factory.getbasetemp() / "properties").mkdir(exist_ok=True)
    (folder / "serving.properties").write_bytes(data)
    with contextlib.suppress(StartupError):
        configuration = Configuration.gather(folder, {})
        assert all(
            isinstance(line, str) for line in configuration.describe() + configuration.warnings()
        )
        assert configuration.settings().job_queue_size >= 1


FORM = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\nvalue\r\n--b--\r\n'


@thorough
@given(
    damaged(FORM, b"a=1&b=%C3%A9"),
    st.sampled_from(["multipart/form-data; boundary=b", "application/x-www-form-urlencoded"]),
)
def test_forms(data, content_type):
    with contextlib.suppress(ValueError):
        assert all(isinstance(name, str) for name, _ in forms.fields(data, content_type))


@thorough
@given(damaged(arrays.to_nd_list([np.eye(2)]), arrays.to_npz([np.eye(2)])))
def test_arrays(data):
    with contextlib.suppress(ValueError):
        assert all(isinstance(array, np.ndarray) for array in arrays.from_nd_list(data))


@thorough
@given(
    damaged(records.encode({"data": "é", "last": True, "code": 424}), b'{"data": "", "last": true}')
)
def test_step_records(data):
    assert isinstance(records.read(data, may_be_json=True), records.Record | None)


@thorough
@given(damaged(b'{"a": 1}\n{"b": "\xc3\xa9"}\n', b'data: {"a": 1}\n\ndata: [DONE]\n\n'))
def test_streams(data):
    with contextlib.suppress(ValueError):
        assert list(stream.records([data])) == list(stream.records(bytes([b]) for b in data))


def test_schemathesis_finds_no_server_error(tiny_llama, tmp_path):
    properties = "option.max_model_len=64\noption.enable_lora=true"
    with Server(chatty_folder(tiny_llama, tmp_path / "model", properties)) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--request-timeout", "120", "--seed", "0"]
        command += ["--phases", "fuzzing" if EFFORT == 1 else "coverage,fuzzing"]
        command += ["--max-examples", str(3 * EFFORT), "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1800)
        print(result.stdout[-1500:])
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.metric("generated_tokens_total") > 0
        # On LMI's routes a bug in the worker is a 424, which Schemathesis takes for a refusal.
        assert "Traceback" not in server.log, server.log[server.log.find("Traceback") :][:3000]
