"""DJL handlers that take batches, take steps, or are async."""

import json

import httpx
import pytest

from tests.support.openapi import without_id
from tests.support.server import Server, at_once, model_folder, wait_for

BATCHED = """
    from djl_python import Input, Output

    def handle(inputs: Input):
        if inputs.is_empty():
            return None
        output = Output().add_property("X-Size", inputs.get_batch_size())
        batch = inputs.get_batches()
        for index, item in reversed(list(enumerate(batch))):
            word = item.get_as_string()
            if word == "raise":
                raise ValueError("a bad word")
            if word == "refuse":
                return Output().error("no thanks", 400)
            if word != "skip" or len(batch) == 1:
                at = 0 if word == "clash" else index
                output.add(f"{word} for {item.get_property('X-Who')}", key="data", batch_index=at)
            output.add_property(f"batch_{index}_X-Word", word)
        return output
"""


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    properties = "option.rolling_batch=disable\nbatch_size=4\nmax_batch_delay=60000"
    with Server(model_folder(tmp_path_factory.mktemp("batched"), properties, BATCHED)) as server:
        yield server


def say(server, words, stagger=0.0):
    def post(index):
        headers = {"X-Who": str(index), "X-Amzn-SageMaker-Custom-Attributes": "batch_size=9"}
        return server.http.post("/invocations", content=words[index], headers=headers)

    return at_once(post, range(len(words)), stagger)


def test_a_batch_fills_and_each_caller_gets_its_own(batched):
    words = [f"word{n}" for n in range(8)]
    for index, response in enumerate(say(batched, words)):
        assert response.text == f"{words[index]} for {index}"
        assert (response.headers["x-size"], response.headers["x-word"]) == ("4", words[index])


@pytest.mark.parametrize(
    ("word", "code"), [("skip", 200), ("clash", 200), ("raise", 424), ("refuse", 400)]
)
def test_one_request_that_spoils_a_batch_costs_the_others_nothing(batched, word, code):
    *others, spoiler = say(batched, ["a", "b", "c", word], stagger=0.05)
    assert [response.text for response in others] == ["a for 0", "b for 1", "c for 2"]
    assert spoiler.status_code == code
    assert code != 200 or spoiler.text == f"{word} for 3"


STEPPING = """
    import time
    from djl_python import Input, Output

    live = []

    def handle(inputs: Input):
        if inputs.is_empty():
            return None
        if inputs.get_property("reset_rollingbatch"):
            live.clear()
        time.sleep(0.01)
        for slot in inputs.get_batches()[len(live):]:
            assert int(slot.get_as_string("seed")) >= 0
            live.append(list(slot.get_as_json()["inputs"]))
        output = Output()
        for index, letters in enumerate(live):
            record = {"data": f"{letters.pop(0)}{len(live)}", "last": not letters}
            if record["data"][0] == "!":
                letters.clear()
                record.update(last=True, error="a bang", code=422)
            if record["data"][0] != "?":
                old = record["data"][0].isupper()
                output.add(record if old else Output.binary_encode(record), "data", index)
            output.add_property(f"batch_{index}_Content-Type", "text/plain")
        live[:] = filter(None, live)
        return output
"""


def test_a_handler_that_is_called_once_for_each_step(tmp_path):
    properties = "option.rolling_batch=scheduler\noption.max_rolling_batch_size=3"
    with Server(model_folder(tmp_path, properties, STEPPING)) as server:
        words = ["harbour" * 4, "Ferry", "gulls" * 3, "lighthouse" * 2, "a"]
        replies = at_once(lambda word: server.post({"inputs": word}), words, 0.01)
        assert [reply.text[::2] for reply in replies] == words
        assert max("".join(reply.text[1::2] for reply in replies)) == "3"
        assert replies[0].headers["content-type"] == "text/plain"

        early, late = (server.post({"inputs": word}) for word in ("!", "a!"))
        assert (early.status_code, without_id(late)) == (422, f"a1{early.text}\n")
        assert "needs one entry for each request" in server.post({"inputs": "a?bc"}).text
        with server.http.stream("POST", "/invocations", json={"inputs": "x" * 20}) as leaving:
            next(leaving.iter_bytes())
        assert server.post({"inputs": "after"}).text[::2] == "after"


PLAIN = """
    from djl_python import Output

    def handle(inputs):
        if not inputs.is_empty():
            fields = {key: inputs.get_as_string(key) for key in inputs.content.get_keys()}
            assert fields.get("data") != "bad" and not inputs.is_batch()
            return Output().add_as_json([inputs.get_property("Content-Type"), fields])
"""


def test_a_plain_handler_beside_rolling_batch_is_called_once_for_each_request(tmp_path):
    with Server(model_folder(tmp_path, "option.rolling_batch=auto", PLAIN)) as server:

        def post(**options):
            return server.http.post("/invocations", **options)

        assert post(content="bad").status_code == 424
        kind, fields = post(json=1).json()
        assert (kind, fields["data"]) == ("application/json", "1")
        assert at_once(lambda n: post(json=n).json()[1], range(4)) == [
            {"data": str(n)} for n in range(4)
        ]

        assert post(data={"a": "é &"}).json()[1] == {"a": "é &", "data": "a=%C3%A9+%26"}
        assert post(json=1, params={"data": "2"}).json()[1] == {"data": "1"}
        assert post(data={"a": "1"}, files={"data": ("f.txt", b"x\r\ny")}).json()[1] == {
            "a": "1",
            "data": "x\r\ny",
        }
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        assert "cut short" in post(content=b"--b\r\n", headers=headers).json()["error"]
        assert "LoRA is not enabled" in server.http.get("/adapters").json()["message"]


ASYNC = """
    import asyncio
    from djl_python import Output
    from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

    state = {"waiting": 0, "cancelled": 0, "adapters": []}

    async def count(fails):
        for n in range(3):
            yield create_stream_chunk_output({"n": n}, n == 2, "ran dry" if fails and n else None)

    async def register_adapter(inputs):
        state["adapters"].append(inputs.get_property("name"))

    async def handle(inputs):
        if inputs.is_empty():
            state["loop"] = id(asyncio.get_running_loop())
            return None
        assert state["loop"] == id(asyncio.get_running_loop())
        match inputs.get_as_json():
            case "state":
                return create_non_stream_output(state)
            case "stream" | "broken" as kind:
                return count(kind == "broken")
            case {"data": _} as page:
                return Output().add_as_json(page)
            case "finalized":
                return create_non_stream_output("").finalize(state.update, {"finalized": True})
            case "refuse":
                return create_non_stream_output("", error="no thanks", code=400)
            case int(quorum):
                state["waiting"] += 1
                try:
                    while state["waiting"] < quorum:
                        await asyncio.sleep(0.01)
                except asyncio.CancelledError:
                    state["cancelled"] += 1
                    raise
                return Output().add("met")
        raise ValueError("what?")
"""


def test_an_async_handler(tmp_path):
    (tmp_path / "adapters/first").mkdir(parents=True)
    with Server(model_folder(tmp_path, "option.enable_lora=true", ASYNC)) as server:
        assert at_once(lambda _: server.post(5).text, range(5)) == ["met"] * 5
        assert server.post("stream").text == '{"n": 0}\n{"n": 1}\n{"n": 2}\n'
        assert without_id(server.post("broken")) == '{"n": 0}\n{"error":"ran dry","code":424}\n'
        assert server.post(page := {"data": "a", "last": False, "code": 404}).json() == page
        server.post("finalized")
        assert server.post("state").json()["finalized"]
        refusal = server.post("refuse")
        assert (refusal.status_code, json.loads(refusal.text)["error"]) == (400, "no thanks")
        assert server.post("other").json()["error"] == "what?"
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/invocations", json=99, timeout=0.5)
        wait_for(lambda: server.post("state").json()["cancelled"])
        server.http.post("/adapters", json={"name": "second", "src": str(tmp_path)})
        assert server.post("state").json()["adapters"] == ["first", "second"]
        assert (
            "has no unregister_adapter" in server.http.delete("/adapters/first").json()["message"]
        )
