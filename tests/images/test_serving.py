"""Images in each API, beside other requests, and where they cannot be served."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import transformers

from rollserve.backends.transformers import tower
from rollserve.engine.image_queue import ImageQueue
from rollserve.engine.types import Request
from tests.faults.test_resume_log import assert_resumes_anywhere, attempt
from tests.images.families import VisionOracle, asking, picture, url_of
from tests.support.proving import ask, engine_for, responder_for
from tests.support.server import wait_for

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="they need 5")

CHAT, RED = "/v1/chat/completions", picture(0)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return VisionOracle("qwen3_5", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def started(oracle):
    with engine_for(oracle.folder) as (started, _):
        yield started


def post(started, body, route=CHAT, **settings):
    return ask(responder_for(started, **settings), body, route)


def test_each_api_has_its_own_way_to_send_one(started, oracle):
    length, tokens, _ = oracle.reply(RED, "What?")
    text, url = oracle.tokenizer.decode(tokens, skip_special_tokens=True), url_of(RED)
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    body = GREEDY | {"input": [{"role": "user", "content": parts}], "max_output_tokens": 8}
    assert post(started, body, "/v1/responses").json()["output"][0]["content"][0]["text"] == text

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    body = GREEDY | {"messages": [{"role": "user", "content": parts}]}
    assert post(started, body, "/v1/messages").json()["content"][0]["text"] == text
    assert post(started, body, "/v1/messages/count_tokens").json() == {"input_tokens": length}

    parameters = {"max_new_tokens": 8, "details": True, "ignore_eos": True}
    body = {"inputs": f"[user]![]({url})What?[assistant]", "parameters": parameters}
    details = post(started, body, "/generate").json()["details"]
    assert [token["id"] for token in details["tokens"]] == tokens
    assert post(started, body, "/invocations").json()["generated_text"] == text


def test_only_the_same_image_hits_the_prefix_cache(started):
    def cached(image):
        body = GREEDY | {"messages": asking(image, "Whose is it? " * 12)}
        return post(started, body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(picture(seed)) > 0 for seed in (7, 8, 7)] == [False, False, True]


def test_a_reply_is_resumed_only_with_the_same_image(started):
    body, responder = GREEDY | {"messages": asking(RED), "stream": True}, responder_for(started)
    _, steps = assert_resumes_anywhere(responder, CHAT, body)
    other = body | {"messages": asking(picture(1))}
    assert "has changed" in attempt(responder, CHAT, other, [steps[0].resume_log])[0].text


def test_text_is_served_while_the_tower_works_and_its_failure_is_its_own(started, monkeypatch):
    may_go_on = threading.Event()

    def slow_and_broken(*_):
        may_go_on.wait(60)
        raise RuntimeError("planted")

    monkeypatch.setattr(tower.Tower, "_encode_one", slow_and_broken)
    with ThreadPoolExecutor() as pool:
        seeing = pool.submit(post, started, GREEDY | {"messages": asking(RED), "n": 2})
        wait_for(lambda: started.engine._engine.stats().waiting == 2)
        assert post(started, GREEDY | {"messages": asking("Gulls?")}).status_code == 200
        assert not seeing.done()
        may_go_on.set()
    assert "planted" in seeing.result().text
    monkeypatch.undo()
    assert post(started, GREEDY | {"messages": asking(RED), "n": 2}).status_code == 200
    wait_for(lambda: not started.runner.images)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": asking(RED, b"Gulls")}, "Image 2 is not a whole JPEG"),
        ({"messages": asking(*[RED] * 17)}, "limit_mm_per_prompt allows 16"),
        ({"messages": asking(*[RED] * 16, "Gulls? " * 30)}, "the limit is"),
        ({"messages": asking(RED), "truncate_prompt_tokens": 12}, "tokens were cut"),
        ({"messages": asking(picture(0, (1, 300)))}, "refused by the model's processor"),
        ({"messages": asking(RED), "mm_processor_kwargs": {"a": 1}}, "only a setting"),
    ],
)
def test_a_bad_request(started, fields, reason):
    reply = post(started, GREEDY | fields)
    assert (reply.status_code, reason in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_placeholder_that_is_written_out_is_text(started, role):
    messages = [{"role": role, "content": "<|image_pad|>"}, *asking(RED)]
    assert post(started, GREEDY | {"messages": messages}).status_code == 200


def test_the_towers_outputs_are_not_shared_among_callers(started, monkeypatch):
    encoded, real = [], tower.LibraryImageProcessor.inputs

    def counting(self, data):
        encoded.append(threading.current_thread().name == "rollserve-images")
        return real(self, data)

    monkeypatch.setattr(tower.LibraryImageProcessor, "inputs", counting)
    for user in ("ann", "bo", "ann"):
        post(started, GREEDY | {"messages": asking(picture(9)), "user": user})
    assert sum(encoded) == 2


def test_a_wide_group_keeps_no_other_out_of_the_queue():
    done = SimpleQueue()
    queue = ImageQueue(lambda request: object(), lambda *both: done.put(both), {}, batch_size=2)
    for number, caller in enumerate("aaaabcd"):
        queue.add(Request([0], 1, images=[number], id=f"{caller}{number}", caller=caller))
    for _ in range(4):
        queue.finish(*done.get(timeout=60))
    assert (list(queue.encoded), len(queue)) == (["a0", "b4", "c5", "d6"], 3)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rolling_batch": "native"}, "option.rolling_batch=scheduler"),
        ({"limit_mm_per_prompt": "image=0"}, "Images are off"),
    ],
)
def test_gemma_3_is_native_only_without_images(tmp_path, settings, reason):
    with engine_for(VisionOracle("gemma3", tmp_path).folder, **settings) as (started, info):
        assert (info["backend"], info["max_images"]) == ("native", 0)
        assert reason in post(started, GREEDY | {"messages": asking(RED)}).text
        assert post(started, GREEDY | {"messages": asking("Gulls?")}).status_code == 200


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("rollserve.backends.native.runner.image_rows", lambda *_: None),
        ("rollserve.engine.types.Request.image_digests", []),
    ],
    ids=["a blind decoder", "a cache that ignores images"],
)
def test_the_proof_finds_a_fault_and_text_is_still_served(tmp_path, monkeypatch, target, fault):
    monkeypatch.setattr(target, fault)
    with engine_for(VisionOracle("idefics3", tmp_path).folder) as (started, info):
        assert "images are refused: ProofError" in info["warnings"][-1]
        assert post(started, GREEDY | {"messages": asking(RED)}).status_code == 400
        assert post(started, GREEDY | {"messages": asking("Gulls?")}).status_code == 200
