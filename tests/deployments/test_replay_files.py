"""`rollserve replay`: the files that it reads, and the command against a real server."""

import codecs
import json
from contextlib import contextmanager

import pytest

from rollserve.replay import printing
from rollserve.replay.capture import BadLine, find_files, read_events
from rollserve.replay.target import Answer
from tests.support import tiny
from tests.support.aws import BUCKET, free_port
from tests.support.captures import GREEDY, PROMPT, as_bytes, line, summary_of, text, with_parameters
from tests.support.server import Server, model_folder, run

# Capture files.


def read(*locations):
    return list(read_events(find_files(map(str, locations), None)[0]))


@pytest.mark.parametrize("encoding", ["BASE64", "JSON", "CSV"])
@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda lines: codecs.BOM_UTF8 + lines.replace("\n", "\r\n").encode(),
        lambda lines: lines.encode("utf-16"),
        lambda lines: lines.rstrip().encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, encoding, saved):
    body = "café\u2028渡".encode()
    (path := tmp_path / "a.jsonl").write_bytes(saved(" \n".join([line(body, b"1", encoding)] * 2)))
    events = read(path)
    assert [(e.place.line, e.request.data, e.reply.data) for e in events] == [
        (1, body, b"1"),
        (3, body, b"1"),
    ]


def test_each_bad_line_is_reported_and_the_rest_are_read(tmp_path):
    good = line(GREEDY, text("é"), "JSON")
    lines = [
        b'{"inputs": "a request, and not a capture"}\n',
        good.replace('"JSON"', '"BASE64"').encode(),
        good.replace('"JSON"', '"GZIP"').encode(),
        line("é".encode(), b"1", "JSON").encode("cp1252"),
        good.encode(),
        good.encode()[:90],
    ]
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    assert [isinstance(each, BadLine) for each in read(path)].count(False) == 1
    summary = summary_of(read(path), lambda _: Answer(200, as_bytes(text("é"))))
    assert (summary["calls"], summary["clean"]) == ({"full": 1}, False)
    words = {1: "no captureData", 2: "not base64", 3: "encoding", 4: "UTF-8", 6: "cut short"}
    assert [bad["line"] for bad in summary["bad_lines"]] == list(words)
    assert all(words[bad["line"]] in bad["reason"] for bad in summary["bad_lines"])
    assert f"{path}:6: it is cut short" in "\n".join(printing.lines(summary))


# The command, against a real server.

HANDLER = """
    from djl_python import Output, huggingface

    def handle(inputs):
        if inputs.get_property("Content-Type") == "text/csv":
            reply = f"{inputs.get_property('Accept')},{inputs.get_property('tenant')}"
            return Output().add(reply).add_property("Content-Type", "text/csv")
        return huggingface.handle(inputs)
"""


@contextmanager
def real_server(folder, model, *settings, **options):
    properties = "\n".join([f"option.model_id={model}", *settings])
    with Server(model_folder(folder, properties, HANDLER), **options) as server:
        yield server


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with real_server(tmp_path_factory.mktemp("served"), tiny_llama) as server:
        yield server


@pytest.fixture(scope="module")
def continuation(tiny_llama):
    return tiny.Oracle(tiny_llama).text(PROMPT, 12)


def test_from_a_difference_to_a_clean_replay(server, tiny_llama, continuation, tmp_path):
    (capture := tmp_path / "capture/2026/01").mkdir(parents=True)
    reply = json.dumps([text(PROMPT + continuation)], indent=2).encode()  # as LMI's dynamic mode
    (capture / "a.jsonl").write_text(line(GREEDY, reply) + line(GREEDY, reply, "JSON"))
    (capture / "notes.txt").write_text("not a capture")
    before = run("replay", capture.parent, "--target", server.url)
    assert before.returncode == 1, before.stderr
    assert f"{capture / 'a.jsonl'}:1, event e-1" in before.stdout
    assert "notes.txt" in before.stdout
    setting = before.stdout.splitlines()[-1].strip()
    with real_server(tmp_path, tiny_llama, setting, env={"ROLLSERVE_API_KEY": "k"}) as mended:
        command = ("replay", capture.parent, "--target", mended.url)
        after = run(*command, env={"ROLLSERVE_API_KEY": "k"})
        assert (after.returncode, after.stdout.splitlines()[-1]) == (0, "No differences.")
        assert "Set ROLLSERVE_API_KEY" in run(*command).stderr


def test_from_s3_to_an_endpoint(server, aws, continuation):
    row = json.loads(line(b"1,2", b"text/csv,blue", "CSV", "text/csv"))
    row["eventMetadata"]["customAttributes"] = ["tenant=blue"]
    session = line({"requestType": "NEW_SESSION"}, b"Session created")
    good = line(GREEDY, text(continuation))
    objects = {
        "chat/AllTraffic/a.jsonl": session + line(reply=b"1") + good + line(GREEDY),
        "chat/AllTraffic/b.jsonl": json.dumps(row)
        + "\n"
        + line(with_parameters(num_beams=4), b"1"),
        "chat-v2/AllTraffic/a.jsonl": "another endpoint's",
    }
    for key, body in objects.items():
        aws.s3.put_object(Bucket=BUCKET, Key=key, Body=body.encode())
    env = aws.env | {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": server.url}

    def replayed(location, *options):
        return run("replay", f"s3://{location}", "--target", "chat", "--json", *options, env=env)

    result = replayed(f"{BUCKET}/chat")
    summary = json.loads(result.stdout)
    assert summary["calls"] == {
        "session": 1,
        "no_request": 1,
        "full": 2,
        "no_reply": 1,
        "status": 1,
    }
    (refusal,) = summary["differences"]
    assert (result.returncode, refusal["cause"], refusal["example"]["line"]) == (1, "refused", 2)
    assert refusal["example"]["replayed"].startswith("424 ")
    assert "num_beams" in refusal["example"]["replayed"]
    result = replayed(f"{BUCKET}/chat/AllTraffic/b.jsonl", "--limit", "1")
    assert (result.returncode, json.loads(result.stdout)["calls"]) == (0, {"full": 1})
    assert "Cannot list s3://absent/chat" in replayed("absent/chat").stderr


def test_a_wrong_path_or_target_is_named(tmp_path):
    url = f"127.0.0.1:{free_port()}"
    result = run("replay", tmp_path / "absent", "--target", url)
    assert (result.returncode, "no .jsonl file at" in result.stderr) == (1, True)
    (tmp_path / "a.jsonl").write_text(line(GREEDY, text("a")))
    result = run("replay", tmp_path, "--target", url)
    assert (result.returncode, f"Nothing answers at {url}" in result.stderr) == (1, True)
