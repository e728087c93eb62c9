"""The API key, the log and the metrics, of one server that has all of them on."""

import json
import os
import shutil

import openai
import pytest
from botocore.exceptions import ClientError

from rollserve.artifacts.locate import Deployment
from rollserve.errors import SettingsError
from rollserve.server.api_key import ApiKey, find_api_key
from rollserve.server.cloudwatch import EmbeddedMetrics
from tests.faults.bodies import lmi
from tests.support import tiny
from tests.support.sabotage import sabotaged
from tests.support.server import Server, model_folder, run, wait_for

KEY, HUB_TOKEN = "correct-horse", "hf_battery_staple"


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("seen") / "model")
    model_folder(folder, "option.time_budget=5\noption.max_model_len=4096")
    flags = ("--api-key", KEY, "--json-output", "--cloudwatch-namespace", "Tiny")
    with sabotaged(folder, *flags, HF_TOKEN=HUB_TOKEN, STEP_SECONDS="0.003") as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def entries(server):
    lines = server.log.splitlines()
    if os.getenv("ON_VLLM"):  # which prints a few lines by itself as it starts
        lines = [line for line in lines if line.startswith("{")]
    return list(map(json.loads, lines))


def entry_for(server, reply):
    server.wait_for_log(request_id := reply.headers["x-request-id"])
    (entry,) = (e for e in entries(server) if e.get("request_id") == request_id)
    return entry


def test_the_key_guards_every_route_but_health(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/nowhere")]
    for key in ("", f"Bearer {KEY}x", f"Basic {KEY}"):
        replies = {r: server.http.request(*r, headers={"Authorization": key}) for r in routes}
        assert {route for route, reply in replies.items() if reply.status_code != 401} == {
            ("get", "/ping"), ("post", "/ping"), ("get", "/health"), ("get", "/")
        }  # fmt: skip


def test_clients_send_the_key_in_their_own_ways(server):
    def complete(key):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
        return client.completions.create(model="", prompt="A", max_tokens=1)

    assert complete(KEY).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError, match="Bearer KEY"):
        complete("wrong")
    call = {"EndpointName": "e", "Body": json.dumps(lmi(stream=False))}
    reply = server.runtime.invoke_endpoint(**call, CustomAttributes=f"a=b; api_key={KEY}")
    assert "generated_text" in json.load(reply["Body"])
    with pytest.raises(ClientError, match="API key is missing"):
        server.runtime.invoke_endpoint(**call)
    assert run("invoke", server.url, "A", env={"ROLLSERVE_API_KEY": KEY}).returncode == 0


def test_metrics_and_the_log_agree_with_the_reply(server):
    names = ("prompt_tokens", "generated_tokens", "prefix_cache_tokens")
    before = [server.metric(f"{name}_total") for name in names]
    count = server.metric("per_token_seconds_count")
    for _ in range(2):
        reply = server.post({"prompt": [7] * 40, "max_tokens": 9, "ignore_eos": True})
    entry = entry_for(server, reply)
    assert (entry["status"], entry["prompt_tokens"], entry["generated_tokens"]) == (200, 40, 9)
    assert 0 < entry["queue_seconds"] < entry["first_token_seconds"] < entry["request_seconds"]
    expected = [total + more for total, more in zip(before, (80, 18, 32), strict=True)]
    wait_for(lambda: [server.metric(f"{name}_total") for name in names] == expected)
    assert server.metric("per_token_seconds_count") == count + 2
    assert (server.metric("workers"), server.metric("fallbacks")) == (1, 0)


def test_a_client_that_leaves_gives_its_blocks_back(server):
    with server.http.stream(
        "POST", "/invocations", json=lmi(max_new_tokens=4000, min_new_tokens=4000)
    ) as reply:
        wait_for(lambda: server.metric("batch_size") == 1 <= server.metric("kv_blocks_used"))
    assert entry_for(server, reply)["cause"] == "disconnected"
    wait_for(lambda: server.metric("batch_size") == server.metric("kv_blocks_used") == 0)


def test_the_time_budget_gives_the_text_so_far(server, tiny_llama):
    reply = server.generate("A", max_new_tokens=4000, ignore_eos_token=True, details=True)[
        "details"
    ]
    assert reply["finish_reason"] == "time_budget"
    tokens = [token["id"] for token in reply["tokens"]]
    assert len(tokens) == reply["generated_tokens"]
    assert tokens[:9] == tiny.Oracle(tiny_llama).tokens("A", 9, eos_token_id=None)


def test_what_callers_send_stays_out_of_the_log_and_the_labels(server):
    fault, error = ("!nan", "NaN") if os.getenv("ON_VLLM") else ("!raise", "RuntimeError: planted")
    server.post(lmi(f"{fault} wombat"))
    server.post(lmi("wombat", top_p="wombat"), "/invocations?q=wombat")
    reply = server.http.get(f"/models/forged%0A%7B%22a%22:1%7D{KEY}")
    assert entry_for(server, reply)["path"] == '/models/forged\n{"a":1}(hidden)'
    assert any(error in entry.get("exception", "") for entry in entries(server))
    shown = server.log + server.http.get("/info").text + server.http.get("/metrics").text
    assert not any(secret in shown for secret in ("wombat", KEY, HUB_TOKEN))
    assert "forged" not in server.http.get("/metrics").text


def test_cloudwatch_gets_what_prometheus_does(server):
    """Last, since it stops the server to have the lines written."""
    server.generate("A")
    totals = {name: server.metric(f"{name}_total") for name in ("generated_tokens", "requests")}
    count = server.metric("first_token_seconds_count")
    server.process.terminate()
    assert server.exit_status() == 0
    lines = [entry for entry in entries(server) if "_aws" in entry]
    for line in lines:
        (directive,) = line["_aws"]["CloudWatchMetrics"]
        assert directive["Namespace"] == "Tiny"
        assert all(isinstance(line[name], str) for name in directive["Dimensions"][0])
        assert all(isinstance(line[m["Name"]], int | list) for m in directive["Metrics"])
    assert {name: sum(line.get(name, 0) for line in lines) for name in totals} == totals
    assert sum(len(line.get("first_token_seconds", ())) for line in lines) == count


def test_a_line_has_no_more_values_than_cloudwatch_reads(capsys):
    lines = EmbeddedMetrics("Tiny")
    for _ in range(250):
        lines.observe("queue_seconds", 1)
    lines.flush({})
    written = map(json.loads, capsys.readouterr().out.splitlines())
    assert [len(line["queue_seconds"]) for line in written] == [100, 100, 50]


def test_a_handler_never_sees_the_key_and_its_errors_forge_no_lines(tmp_path):
    handler = """
        def handle(inputs):
            if not inputs.is_empty():
                raise ValueError(f"{inputs.get_as_json()} {inputs.get_properties()}")
    """
    with Server(model_folder(tmp_path, handler=handler), env={"ROLLSERVE_API_KEY": KEY}) as server:
        server.http.headers["Authorization"] = f"bearer {KEY}"
        server.http.headers["X-Amzn-SageMaker-Custom-Attributes"] = f"api_key={KEY};colour=red"
        error = server.post("\n2026-01-01 forged\r\x1b[2J https://me:pw@host/").json()["error"]
        assert "'colour': 'red'" in error
        assert KEY not in error
        assert server.post("", "/v1/completions").json()["error"]["message"].startswith(" {")
        assert server.post(KEY, "/generate").json()["error"].startswith("(hidden)")
        server.wait_for_log("POST /invocations 424 .* cause=handler")
        assert "\n  2026-01-01 forged\\r\\x1b[2J https://(hidden)@host/" in server.log


@pytest.mark.parametrize(("own_code", "expected"), [(False, ApiKey(("k",))), (True, None)])
def test_tgis_variable_is_a_key_unless_a_handler_may_want_it(tmp_path, own_code, expected, caplog):
    model_folder(tmp_path, handler="pass" if own_code else None)
    assert find_api_key({"API_KEY": "k"}, Deployment.locate(str(tmp_path), {})) == expected
    assert ("guards nothing" in caplog.text) == own_code


def test_an_empty_key_does_not_leave_the_server_open():
    with pytest.raises(SettingsError, match="API key is empty"):
        find_api_key({"ROLLSERVE_API_KEY": " "}, None)
