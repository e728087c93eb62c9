"""Deployments that were written for AWS's vLLM container: its variables, and its replies."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers

from rollserve.artifacts.locate import Deployment
from rollserve.config.sources import Configuration
from rollserve.server.api_key import ApiKey, find_api_key
from tests.server.test_requirements import add_wheel
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.encoders import tiny_encoder
from tests.support.openapi import OpenApi
from tests.support.sabotage import chatty_folder
from tests.support.server import Server, model_folder, refusal, run, write

MESSAGES = [{"role": "user", "content": "When does the ferry leave?"}]
GREEDY = {"max_tokens": 8, "temperature": 0}
KEY = "a-long-secret-key"
TEXTS = ["The ferry leaves at seven.", "Gulls"]


def settings_of(**variables):
    environ = {f"SM_VLLM_{name}": value for name, value in variables.items()}
    return Configuration.gather(None, environ).settings()


@pytest.mark.parametrize(
    ("variables", "attribute", "expected"),
    [
        ({"MAX_NUM_SEQS": "4"}, "max_rolling_batch_size", 4),
        ({"MODEL": "org/name"}, "model_id", "org/name"),
        ({"DTYPE": "bfloat16"}, "dtype", "bf16"),
        ({"TRUST_REMOTE_CODE": ""}, "trust_remote_code", True),
        ({"TRUST_REMOTE_CODE": "TRUE"}, "trust_remote_code", True),
        ({"ENABLE_PREFIX_CACHING": "false"}, "enable_prefix_caching", True),
        ({"NO_ENABLE_PREFIX_CACHING": "true"}, "enable_prefix_caching", False),
        ({"SERVED_MODEL_NAME": '["first", "second"]'}, "served_model_name", "first"),
        ({"SERVED_MODEL_NAME": "[]"}, "served_model_name", None),
        ({"LORA_MODULES": '["a=/x", "b=/y"]'}, "lora_adapters", "a=/x,b=/y"),
        ({"LORA_MODULES": "a=/x b=/y"}, "lora_adapters", "a=/x,b=/y"),
        (
            {"LORA_MODULES": '{"name": "a", "path": "/x"} {"name": "b", "path": "/y"}'},
            "lora_adapters",
            "a=/x,b=/y",
        ),
        ({"BLOCK_SIZE": "32"}, "others", {"block_size": "32"}),
        ({"ENFORCE_EAGER": "false"}, "profile", "vllm"),
        ({"MODEL": "", "HF_TOKEN": "t"}, "model_id", None),
    ],
)
def test_a_variable_is_read_as_that_container_reads_it(variables, attribute, expected):
    assert getattr(settings_of(**variables), attribute) == expected


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("SM_VLLM_ENABLE_PREFIX_CACHING", "false", "set SM_VLLM_NO_ENABLE_PREFIX_CACHING=true"),
        ("SM_VLLM_MAX_MODEL_LENGTH", "9", "only where vLLM serves. The nearest is option.max_mod"),
        ("SM_VLLM_ALLOWED_ORIGINS", '["*"]', "SM_VLLM_ALLOWED_ORIGINS"),
        ("SM_VLLM_DATA_PARALLEL_SIZE", "2", "has no effect: spare GPUs hold replicas"),
        ("PROCESS_AUTO_RECOVERY", "false", "PROCESS_AUTO_RECOVERY is another container's"),
        ("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "text/csv", "only a toolkit script's replies"),
        ("TRANSFORMERS_CACHE", "/tmp", "HF_HUB_CACHE has replaced it"),
    ],
)
def test_a_variable_that_does_nothing_is_named(name, value, words):
    assert words in " ".join(Configuration.gather(None, {name: value}).warnings())


def test_the_model_is_the_variables_then_the_folders_then_the_hubs(tiny_llama, tmp_path):
    def model_id(folder, **environ):
        return Deployment.locate(str(folder), {"HF_MODEL_ID": "a/hub"} | environ).settings.model_id

    assert model_id(tiny_llama, SM_VLLM_MODEL="a/named") == "a/named"
    assert model_id(tiny_llama, SM_VLLM_MAX_NUM_SEQS="4") == str(tiny_llama)
    assert model_id(tmp_path, SM_VLLM_MAX_NUM_SEQS="4") == "a/hub"
    assert model_id(tiny_llama) == "a/hub"  # as in LMI


def test_a_variable_of_lmis_beside_them_changes_neither_the_replies_nor_the_key(tiny_llama):
    environ = {"SM_VLLM_MAX_NUM_SEQS": "4", "TENSOR_PARALLEL_DEGREE": "1", "VLLM_API_KEY": KEY}
    deployment = Deployment.locate(str(tiny_llama), environ)
    assert deployment.settings.profile == "vllm"
    assert find_api_key(environ, deployment) == ApiKey((KEY,), "/v1/")


def test_a_flag_that_would_change_replies_stops_start_up(tiny_llama):
    assert "response_role" in refusal(tiny_llama, env={"SM_VLLM_RESPONSE_ROLE": "bot"})


def test_a_templates_variables_come_as_one(tiny_llama):
    variables = json.dumps({"SM_VLLM_MAX_MODEL_LEN": 77, "SM_VLLM_MAX_NUM_SEQS": "2"})
    env = {"ROLLSERVE_VARIABLES": variables, "SM_VLLM_MAX_NUM_SEQS": "3"}
    with Server(tiny_llama, env=env) as server:
        assert (server.info["max_model_len"], server.info["max_batch_size"]) == (77, 3)
        assert "has no effect" not in server.log
    wrong = run("serve", tiny_llama, env={"ROLLSERVE_VARIABLES": "A=b"})
    assert wrong.returncode
    assert "should be a JSON object" in wrong.stderr


def test_the_supervisors_variables_for_pip(tmp_path):
    handler = """
        from importlib.util import find_spec
        from djl_python import Output

        def handle(inputs):
            return Output().add_as_json([bool(find_spec(name)) for name in ("listed", "asked")])
    """
    folder = write(tmp_path, {"model.py": handler, "requirements.txt": "listed"})
    add_wheel(folder, "listed", "1.0")
    add_wheel(folder, "asked", "1.0")
    with Server(folder, env={"STANDARD_AUTO_INSTALL_REQ": "false"}) as server:
        assert server.post({}).json() == [False, False]
    arguments = f"--no-index --find-links {folder}/requirements asked"
    with Server(folder, env={"STANDARD_PIP_ARGS": arguments}) as server:
        assert server.post({}).json() == [False, True]


class TestAGenerator:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_llama, tmp_path_factory):
        folder = chatty_folder(
            tiny_llama, tmp_path_factory.mktemp("chatty"), "option.max_model_len=50"
        )
        adapter = tmp_path_factory.mktemp("adapter")
        adapted = save_adapter(tiny_llama, adapter)
        variables = {
            "MAX_MODEL_LEN": "200",
            "MAX_NUM_SEQS": "4",
            "TENSOR_PARALLEL_SIZE": "1",
            "SERVED_MODEL_NAME": "ferry",
            "ENABLE_LORA": "",
            "LORA_MODULES": json.dumps({"name": "tide", "path": str(adapter)}),
            "API_KEY": KEY,
        }
        with Server(folder, env={f"SM_VLLM_{k}": v for k, v in variables.items()}) as server:
            server.oracle, server.adapted = tiny.Oracle(folder), adapted
            server.answer = server.oracle.text(server.oracle.chat_prompt(MESSAGES), 8)
            yield server

    def invoke(self, server, body, **options):
        reply = server.runtime.invoke_endpoint(
            EndpointName="e", ContentType="application/json", Body=json.dumps(body), **options
        )
        return json.load(reply["Body"])

    def test_the_variables_configure_the_native_backend_above_a_file(self, server):
        info = server.info
        assert (info["backend"], info["max_model_len"], info["max_batch_size"]) == (
            "native",
            200,
            4,
        )

    def test_invocations_takes_a_chat_or_a_completion(self, server):
        chat = self.invoke(server, {"messages": MESSAGES, **GREEDY})
        assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("ferry", server.answer)
        completion = self.invoke(server, {"prompt": "Gulls", **GREEDY})
        assert completion["choices"][0]["text"] == server.oracle.text("Gulls", 8)

    def test_a_stream_is_server_sent_events(self, server):
        body = json.dumps({"messages": MESSAGES, "stream": True, **GREEDY})
        reply = server.runtime.invoke_endpoint_with_response_stream(
            EndpointName="e", ContentType="application/json", Body=body
        )
        text = b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"]).decode()
        *events, done, nothing = text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        deltas = [json.loads(e.removeprefix("data: "))["choices"][0]["delta"] for e in events]
        assert "".join(delta.get("content") or "" for delta in deltas) == server.answer

    @pytest.mark.parametrize(
        ("content", "words"),
        [
            ("{}", "messages"),
            ("{", "JSON"),
            ('{"prompt": "a", "temperature": -1}', "temperature"),
            (json.dumps({"prompt": "Gulls " * 300}), "200"),
        ],
    )
    def test_errors_are_openais(self, server, content, words):
        headers = {"Content-Type": "application/json"}
        reply = server.http.post("/invocations", content=content, headers=headers)
        assert reply.status_code == 400
        assert words in reply.json()["error"]["message"]

    def test_a_custom_attribute_names_the_route(self, server):
        body = {"input": MESSAGES, "max_output_tokens": 8, "temperature": 0}
        reply = self.invoke(server, body, CustomAttributes="a=b, route=/v1/responses c=d")
        assert reply["output"][0]["content"][0]["text"] == server.answer
        with pytest.raises(server.runtime.exceptions.ModelError, match="route= should be one of"):
            self.invoke(server, body, CustomAttributes="route=/adapters")

    def test_an_adapter_is_named_by_the_body_or_by_the_header(self, server):
        body, expected = {"prompt": "Gulls", **GREEDY}, server.adapted.text("Gulls", 8)
        assert expected != server.oracle.text("Gulls", 8)
        assert server.post(body | {"model": "tide"}).json()["choices"][0]["text"] == expected
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "tide"}
        reply = server.http.post("/invocations", json=body | {"model": "ferry"}, headers=header)
        assert reply.json()["choices"][0]["text"] == expected

    def test_adapters_change_only_if_that_is_allowed(self, server):
        reply = server.http.delete("/adapters/tide")
        assert (reply.status_code, "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text) == (403, True)

    def test_the_key_guards_v1_alone(self, server):
        assert server.post({"prompt": "Gulls"}, "/v1/completions").status_code == 401
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
        assert client.completions.create(model="ferry", prompt="Gulls", max_tokens=1).choices
        assert "guards only /v1/" in server.log
        assert KEY not in server.log

    @pytest.mark.parametrize("component", ["", "/inference-components/c"])
    def test_the_runtimes_path_for_openais_clients(self, server, component):
        url = f"{server.url}/endpoints/e{component}/openai/v1"
        create = openai.OpenAI(base_url=url, api_key="token", max_retries=0).chat.completions.create
        whole = create(model="", messages=MESSAGES, **GREEDY)
        assert whole.choices[0].message.content == server.answer
        chunks = create(model="", messages=MESSAGES, stream=True, **GREEDY)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == server.answer
        with pytest.raises(openai.BadRequestError, match="temperature"):
            create(model="", messages=MESSAGES, temperature=-1)
        assert server.http.post(f"{url}/nothing", json={}).json()["error"]["code"] == 404

    def test_sessions_are_off(self, server):
        reply = server.post({"requestType": "NEW_SESSION"})
        assert reply.status_code == 400
        assert "SAGEMAKER_ENABLE_STATEFUL_SESSIONS=true" in reply.json()["error"]["message"]


@torch.no_grad()
def outputs_of(folder, auto, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return auto.from_pretrained(folder)(**tokenizer(*texts, return_tensors="pt"))[0][0]


@pytest.mark.parametrize("is_encoder", [True, False])
def test_an_embedder_pools_as_vllm_does(tiny_llama, tmp_path, is_encoder):
    folder = tiny_encoder(tmp_path, "Model") if is_encoder else tiny_llama
    with Server(folder, env={"SM_VLLM_RUNNER": "pooling"}) as server:
        data = server.post({"input": TEXTS}).json()["data"]
    for text, entry in zip(TEXTS, data, strict=True):
        state = outputs_of(folder, transformers.AutoModel, text)[0 if is_encoder else -1]
        np.testing.assert_allclose(entry["embedding"], state / state.norm(), atol=1e-5)


def test_a_classifier(tmp_path):
    folder = tiny_encoder(tmp_path, "ForSequenceClassification", ("calm", "rough"))
    auto = transformers.AutoModelForSequenceClassification
    expected = torch.stack([outputs_of(folder, auto, text) for text in TEXTS]).softmax(1)
    with Server(folder, env={"SM_VLLM_MAX_NUM_SEQS": "4"}) as server:
        for route in ("/invocations", "/classify"):
            data = server.post({"input": TEXTS}, route).json()["data"]
            np.testing.assert_allclose([entry["probs"] for entry in data], expected, atol=1e-5)
            assert [e["label"] for e in data] == [("calm", "rough")[i] for i in expected.argmax(1)]
        refused = server.post({"query": "When?", "documents": TEXTS})
        assert "needs a model with one label" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
    ],
)
def test_a_classifier_has_the_activation_that_its_config_asks_for(tmp_path, config, activation):
    folder = tiny_encoder(tmp_path, "ForSequenceClassification")
    tiny.edit_json(folder / "config.json", **config)
    logits = outputs_of(folder, transformers.AutoModelForSequenceClassification, "Gulls")
    with Server(folder) as server:
        (entry,) = server.post({"input": "Gulls"}, "/classify").json()["data"]
    np.testing.assert_allclose(entry["probs"], activation(logits), atol=1e-5)


def test_a_cross_encoder(tmp_path):
    folder = tiny_encoder(tmp_path, "ForSequenceClassification", ("score",))
    auto = transformers.AutoModelForSequenceClassification
    logits = torch.cat([outputs_of(folder, auto, "When?", text) for text in TEXTS])
    with Server(model_folder(folder)) as server:
        server.http.event_hooks["response"] = [OpenApi(server).check]

        def scores(**body):
            data = server.post({"text_1": "When?", "text_2": TEXTS} | body, "/score").json()["data"]
            return [entry["score"] for entry in data]

        np.testing.assert_allclose(scores(), logits.sigmoid(), atol=1e-5)
        np.testing.assert_allclose(scores(use_activation=False), logits, atol=1e-5)
        body = {"query": "When?", "documents": TEXTS, "top_n": 1}
        for route in ("/rerank", "/v2/rerank", "/invocations"):
            (best,) = server.post(body, route).json()["results"]
            assert best["document"]["text"] == TEXTS[logits.argmax()]
            assert best["relevance_score"] == pytest.approx(logits.max().sigmoid().item(), abs=1e-5)
        uneven = server.post({"text_1": TEXTS, "text_2": TEXTS * 2}, "/score")
        assert uneven.status_code == 400
