"""The handlers and middleware of AWS's vLLM container, set up by AWS's own library."""

import json
import shutil

import httpx
import pytest

from tests.support import tiny
from tests.support.server import Server, at_once, refusal, wait_for, write

GREEDY = {"max_tokens": 8, "temperature": 0}

MIDDLEWARE = """
    import asyncio, json, pathlib
    from fastapi import Request, Response
    from fastapi.responses import JSONResponse
    from model_hosting_container_standards.common.fastapi.middleware import (
        custom_middleware, input_formatter, output_formatter,
    )
    from model_hosting_container_standards.logging_config import logger
    import model_hosting_container_standards.sagemaker as standards

    @custom_middleware("throttle")
    async def throttle(request, call_next):
        if "x-full" in request.headers:
            return JSONResponse({"error": "full"}, 429)
        if "x-who" in request.headers:
            return JSONResponse([request.client.host, request.headers.get("authorization")])
        if "x-fail" in request.headers:
            raise KeyError("harbour")
        return await call_next(request)

    @input_formatter
    async def rename(request: Request):
        body = await request.json()
        if "question" in body:
            body["prompt"] = body.pop("question")
            request._body = json.dumps(body).encode()
        return request

    @output_formatter
    async def stamp(response: Response):
        response.headers["x-stamp"] = "seen"
        response.headers.append("x-stamp", "twice")
        return response

    @standards.custom_ping_handler
    async def ping(request: Request):
        if pathlib.Path("slow").exists():
            await asyncio.sleep(30)
        return JSONResponse({"tide": "low"}, 503 if pathlib.Path("ill").exists() else 200)
"""


class TestMiddleware:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_llama, tmp_path_factory):
        folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("hosted") / "model")
        write(folder, {"model.py": MIDDLEWARE})
        with Server(folder, env={"VLLM_API_KEY": "key"}) as server:
            server.http.headers["Authorization"] = "Bearer key"
            server.folder, server.oracle = folder, tiny.Oracle(folder)
            yield server

    @pytest.mark.parametrize("route", ["/invocations", "/v1/completions"])
    def test_it_surrounds_the_built_in_handler(self, server, route):
        prompts = ["Gulls", "The ferry", tiny.TEXT]
        replies = at_once(
            lambda prompt: server.post({"question": prompt, **GREEDY}, route), prompts
        )
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.json()["choices"][0]["text"] == server.oracle.text(prompt, 8)
            assert reply.headers["x-stamp"] == "seen, twice"

    def test_a_stream_passes_through(self, server):
        reply = server.post({"question": "Gulls", "stream": True, **GREEDY})
        *events, done = reply.text.removesuffix("\n\n").split("\n\n")
        texts = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
        assert ("".join(texts), done) == (server.oracle.text("Gulls", 8), "data: [DONE]")
        assert reply.headers["content-type"].startswith("text/event-stream")

    @pytest.mark.parametrize("stream", [False, True])
    def test_the_built_in_handlers_errors_keep_their_status(self, server, stream):
        reply = server.post({"question": "Gulls", "temperature": -1, "stream": stream})
        assert reply.status_code == 400
        assert "temperature" in reply.json()["error"]["message"]

    def test_no_route_gets_past_the_throttle(self, server):
        def status(route):
            body = {"prompt": "Gulls", "inputs": "Gulls"}
            return server.http.post(route, json=body, headers={"x-full": "1"}).status_code

        routes = ["/invocations", "/v1/completions", "/predictions/model", "/generate", "/"]
        assert list(map(status, routes)) == [429, 429, 429, 404, 404]

    def test_it_knows_its_caller(self, server):
        transport = httpx.HTTPTransport(local_address="127.0.0.9")
        with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as client:
            reply = client.post("/invocations", headers={"x-who": "1", "Authorization": "own"})
        assert reply.json() == ["127.0.0.9", "own"]

    def test_an_exception_fails_one_request(self, server):
        reply = server.http.post("/invocations", json={"prompt": "a"}, headers={"x-fail": "1"})
        assert reply.status_code == 500
        assert "harbour" in reply.json()["error"]["message"]
        assert server.post({"question": "Gulls", **GREEDY}).status_code == 200

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_client_that_leaves_frees_its_place(self, server, stream):
        before = server.metric("generated_tokens_total")
        body = {"question": "Gulls", "max_tokens": 240, "n": 64, "ignore_eos": True}
        with server.raw_post(body | {"stream": stream}):
            wait_for(lambda: server.metric("generated_tokens_total") > before)
        wait_for(lambda: not server.metric("open_requests"))
        assert server.metric("generated_tokens_total") - before < 240 * 64

    def test_the_ping_handler_answers_if_it_does_so_in_time(self, server):
        def ping(state):
            (server.folder / state).touch()
            reply = server.http.get("/ping", headers={"x-full": "1"})
            (server.folder / state).unlink()
            return reply.status_code, reply.json()

        assert ping("well") == (200, {"tide": "low"})
        assert ping("ill") == (503, {"tide": "low"})
        assert ping("slow") == (200, {"model": {"status": "Healthy"}})

    def test_the_library_does_not_silence_the_log(self, server):
        assert "Handler: the handlers and middleware of model.py" in server.log


HANDLERS = """
    from fastapi import Request
    from fastapi.responses import StreamingResponse
    import model_hosting_container_standards.sagemaker as standards

    async def custom_sagemaker_invocation_handler(request: Request):
        return {"by": "name"}

    async def chosen(request: Request):
        return {"by": "variable"}
"""
DECORATED = """
    @standards.custom_invocation_handler
    async def decorated(request: Request):
        if (await request.json()).get("stream"):
            return StreamingResponse(iter(["a", "b"]), media_type="text/plain")
        tokenizer = request.app.state.engine_client.get_tokenizer()
        return {"by": "decorator", "ids": tokenizer.encode("Gulls")}
"""
VLLMS_MIDDLEWARE = """
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-path"] = request.url.path
        return response
"""


def test_a_function_is_found_by_its_name_in_the_script_that_is_named(folder):
    write(folder, {"code/model.py": HANDLERS, "code/extra.py": VLLMS_MIDDLEWARE})
    env = {"CUSTOM_SCRIPT_FILENAME": "code/model.py", "SM_VLLM_MIDDLEWARE": "extra.stamp"}
    with Server(folder, env=env) as server:
        reply = server.post({})
        assert (reply.json(), reply.headers["x-path"]) == ({"by": "name"}, "/invocations")
        completion = server.post({"prompt": "Gulls", **GREEDY}, "/v1/completions").json()
        assert completion["choices"][0]["text"] == tiny.Oracle(folder).text("Gulls", 8)


def test_a_decorator_outranks_the_name(folder):
    with Server(write(folder, {"model.py": HANDLERS + DECORATED})) as server:
        ids = tiny.byte_level_tokenizer().encode("Gulls")
        assert server.post({}).json() == {"by": "decorator", "ids": ids}
        assert server.post({"stream": True}).text == "ab"


def test_a_variable_outranks_both(folder):
    env = {"CUSTOM_FASTAPI_INVOCATION_HANDLER": "model:chosen"}
    with Server(write(folder, {"model.py": HANDLERS + DECORATED}), env=env) as server:
        assert server.post({"requestType": "NEW_SESSION"}).json() == {"by": "variable"}


def test_a_variable_may_name_a_route(folder):
    with Server(folder, env={"CUSTOM_FASTAPI_INVOCATION_HANDLER": "/v1/completions"}) as server:
        assert "prompt" in server.post({"messages": []}).json()["error"]["message"]
        assert server.post({"prompt": "Gulls", **GREEDY}).json()["object"] == "text_completion"


def test_lmis_handler_still_runs_beside_the_variables(tmp_path):
    handler = "from djl_python import Output\ndef handle(inputs): return Output().add('LMI')"
    with Server(write(tmp_path, {"model.py": handler}), env={"SM_VLLM_DTYPE": "auto"}) as server:
        assert server.post({}).text == "LMI"


def handler_with(line, imports=""):
    return f"{imports}\nasync def custom_sagemaker_invocation_handler(request):\n    {line}"


REFUSED = {
    "needs the vLLM backend": ({"model.py": handler_with("...", "import vllm")}, {}),
    "uses app.state.openai_serving_chat": (
        {"model.py": handler_with("request.app.state.openai_serving_chat")},
        {},
    ),
    "uses engine_client.reset_prefix_cache": (
        {"model.py": handler_with("e = request.app.state.engine_client; e.reset_prefix_cache()")},
        {},
    ),
    "CUSTOM_PRE_PROCESS=own.py:absent cannot be loaded": (
        {"own.py": ""},
        {"CUSTOM_PRE_PROCESS": "own.py:absent"},
    ),
    "own.py, which does not exist": ({}, {"CUSTOM_SCRIPT_FILENAME": "own.py"}),
    "=/nowhere is no route": ({}, {"CUSTOM_FASTAPI_INVOCATION_HANDLER": "/nowhere"}),
    "SM_VLLM_MIDDLEWARE=absent.f cannot be loaded": ({}, {"SM_VLLM_MIDDLEWARE": "absent.f"}),
    "Remove one of them": (
        {"model.py": handler_with("...")},
        {"OPTION_ENTRYPOINT": "djl_python.lmi_vllm.vllm_async_service"},
    ),
    "No module named 'absent'": ({"model.py": handler_with("...", "import absent")}, {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_code_that_would_be_skipped_or_would_fail_stops_start_up(folder, reason):
    files, environ = REFUSED[reason]
    assert reason in refusal(write(folder, files), env=environ)
