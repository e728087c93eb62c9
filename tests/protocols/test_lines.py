"""Batch Transform, and the large bodies of asynchronous endpoints."""

import json
from unittest import mock

import pytest

from rollserve.messages import Input
from tests.support.proving import engine_for, responder_for
from tests.support.server import Server, run

JSON_LINES = {"Content-Type": "application/jsonlines"}


def line(prompt, tokens=4, **more):
    return json.dumps(
        {"inputs": prompt, "parameters": {"max_new_tokens": tokens}, **more}, ensure_ascii=False
    )


def transform(server, data, headers=JSON_LINES):
    reply = server.http.post("/invocations", content=data, headers=headers)
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, "application/jsonlines")
    assert reply.text.endswith("\n")
    return [json.loads(text) for text in reply.text.splitlines()]


def test_a_line_out_for_each_line_in_and_a_bad_one_fails_alone(server, oracle):
    jobs = [(f"Buoy {n}\u2028", 12 - n % 12) for n in range(100)]
    lines = [line(*job, stream=job[1] == 5).encode() for job in jobs]
    bad = {3: b"{", 20: b"", 21: b"\xff", 70: b'{"inputs": 5}', 71: line("word " * 9000).encode()}
    for index, text in bad.items():
        lines.insert(index, text)
    replies = transform(server, b"\n".join(lines))
    assert [index for index, reply in enumerate(replies) if "error" in reply] == list(bad)
    texts = [reply["generated_text"] for reply in replies if "error" not in reply]
    assert texts == [oracle.text(*job) for job in jobs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_in_either_schema(server, oracle, encoding):
    openai = json.dumps({"prompt": "Gulls", "max_tokens": 4, "temperature": 0})
    first, second = transform(server, f"{line('Café')}\r\n{openai}\r\n".encode(encoding))
    assert first["generated_text"] == oracle.text("Café", 4)
    assert second["choices"][0]["text"] == oracle.text("Gulls", 4)


def test_a_payload_cut_after_a_blank_line_does_not_shift_the_next(server):
    assert ["error" in reply for reply in transform(server, f"{line('a')}\n\n")] == [False, True]


def test_the_command_line_sends_a_file_of_lines(server, oracle, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(f"{{\n{line('Gulls')}\n")
    bad, good = run("invoke", server.url, "--body", tmp_path / "prompts.jsonl").stdout.splitlines()
    assert "error" in json.loads(bad)
    assert json.loads(good) == {"generated_text": oracle.text("Gulls", 4)}


def test_lines_share_the_batch_and_are_cancelled_together(tiny_llama):
    inputs = Input()
    inputs.properties = JSON_LINES
    inputs.content.add("data", "\n".join(line(f"Buoy {n}", 1 + 99 * n) for n in range(50)).encode())
    with engine_for(tiny_llama, max_rolling_batch_size=4) as (started, _):
        engine = started.engine
        with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
            (output,) = responder_for(started, max_rolling_batch_size=4)([inputs])
            next(output._deferred)
        assert submit.call_count == 8  # a batch, and one in waiting; not the whole file
        del output
        assert engine._open == {}


def test_a_batch_job_and_its_limits(folder, oracle):
    env = {
        "SAGEMAKER_BATCH": "true",
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": "70",
        "OPTION_OUTPUT_FORMATTER": "sse",
    }
    with Server(folder, env=env) as server:
        assert server.http.get("/execution-parameters").json() == {
            "MaxConcurrentTransforms": 32,
            "BatchStrategy": "SINGLE_RECORD",
            "MaxPayloadInMB": 3,
        }
        as_json, expected = (
            {"Content-Type": "application/json"},
            {"generated_text": oracle.text("Gulls", 4)},
        )
        assert transform(server, f"{line('Gulls')}\n" * 2, as_json) == [expected] * 2
        assert "inputs is required" in transform(server, "{}", as_json)[0]["error"]
        assert transform(server, "Gulls", {"Content-Type": "text/plain"})[0]["generated_text"]
        assert transform(server, line("Gulls") + " " * (65 << 20)) == [expected]
        assert server.http.post("/invocations", content=b" " * (71 << 20)).status_code == 413


def test_lines_under_another_content_type_get_advice(server):
    reply = server.http.post("/invocations", content=f"{line('a')}\n{line('b')}")
    assert "application/jsonlines" in reply.json()["error"]
