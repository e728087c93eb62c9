"""Settings as other servers spell them, and what start-up says of those that it does not use."""

import json

import pytest

from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from tests.support import tiny
from tests.support.proving import reply_of
from tests.support.sabotage import chatty_folder
from tests.support.server import Server, model_folder, refusal, run

PROMPT = tiny.TEXT[:60]


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("max_model_len", "32k", 32_000),
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "25.6k", 25_600),
        ("max_model_len", "auto", None),
        ("max_model_len", "-1", None),
        ("max_rolling_batch_prefill_tokens", "2K", 2048),
        ("kv_cache_memory_bytes", "1G", 1 << 30),
        ("task", "auto", None),
        ("dtype", "float", "fp32"),
        ("quantize", "awq_marlin", "awq_marlin"),
    ],
)
def test_spellings(key, written, meant):
    assert getattr(Settings.parse({key: written}), key) == meant


def test_settings_that_imply_others():
    assert Settings.parse({"dtype": "int8"}).bits == 8
    assert Settings.parse({"rolling_batch": "vllm"}).max_rolling_batch_size == 256
    sized = Settings.parse({"rolling_batch": "vllm", "max_rolling_batch_size": 4})
    assert sized.max_rolling_batch_size == 4


def test_start_up_names_what_will_not_do_as_was_meant(folder):
    properties = """
        option.max_model_len=0.2k
        option.task=auto
        option.predict_timeout=240
        option.model_loading_timeout=7200
    """
    env = {"OPTION_MAX_MODEL_LEN": "99", "SM_SGLANG_MAX_MODEL_LEN": "9", "SM_SGLANG_TP": "1"}
    with Server(model_folder(folder, properties), env=env) as server:
        assert server.info["max_model_len"] == 200
        assert server.generate(PROMPT)["generated_text"] == tiny.Oracle(folder).text(PROMPT, 30)
    findings = json.dumps(json.loads(run("check", folder, "--json", env=env).stdout))
    for words in (
        "SM_SGLANG_MAX_MODEL_LEN is another container's, and is not read. The nearest setting is "
        "option.max_model_len",
        "SM_SGLANG_TP is another container's",
        "(from OPTION_MAX_MODEL_LEN) is overridden, from serving.properties",
        "ends an unstreamed call after 60 s",
        "at most 3600 s to pass a health check",
    ):
        assert words in server.log
        assert words in findings
    assert "has no chat template" in server.log


def test_a_deployment_that_will_do_as_was_meant_has_no_warning(tmp_path):
    env = {
        "OPTION_DTYPE": "FP32",
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": "6",
        "SAGEMAKER_TS_BATCH_SIZE": "2",
    }
    folder = model_folder(tmp_path, "option.dtype=fp32\noption.predict_timeout=600")
    assert Configuration.gather(folder, env).warnings() == []


def test_an_unknown_parser_fails_only_the_requests_that_need_it(tiny_llama, tmp_path):
    folder = chatty_folder(tiny_llama, tmp_path, "option.tool_call_parser=hunyuan_a13b")
    template = "{% if enable_thinking is not false %}<thought>{% endif %}"
    (folder / "chat_template.jinja").write_text(
        tiny.CHAT_TEMPLATE.replace("<tool_call>", "CALL") + template
    )
    chat = {"messages": [{"role": "user", "content": "Gulls?"}], "max_tokens": 2}
    plain = chat | {"chat_template_kwargs": {"enable_thinking": False}}
    tools = {"tools": [{"type": "function", "function": {"name": "go"}}]}
    with Server(folder, env={"OPTION_REASONING_PARSER": "granite"}) as server:
        for body, code, words in (
            ({"inputs": PROMPT}, 200, "generated_text"),
            (plain, 200, "choices"),
            (plain | tools | {"tool_choice": "required"}, 200, "choices"),
            (plain | tools, 400, "option.tool_call_parser"),
            (chat, 400, "reasoning_parser=granite"),
        ):
            response = server.post(body, "/v1/chat/completions" if "messages" in body else "/")
            assert (response.status_code, words in response.text) == (code, True), response.text
        assert server.log.count("the chats that need it will be refused") == 2


def test_a_setting_that_would_change_replies_stops_start_up(folder):
    log = refusal(model_folder(folder, "option.bedrock_compat=true\noption.pooler_config={}"))
    assert "option.bedrock_compat" in log.splitlines()[-1]
    assert "option.pooler_config" in log.splitlines()[-1]


def test_a_model_that_only_another_containers_variable_names(tmp_path):
    log = refusal(tmp_path, env={"SM_SGLANG_MODEL_PATH": "org/name"})
    assert "SM_SGLANG_MODEL_PATH is another container's" in log


def test_decoding_strategy(folder):
    body = {"inputs": PROMPT, "parameters": {"seed": 1}}
    asked = {"inputs": PROMPT, "parameters": {"seed": 1, "do_sample": True}}
    sampled = reply_of(folder, body, decoding_strategy="sampling").json()
    assert sampled == reply_of(folder, asked).json() != reply_of(folder, body).json()


def test_option_env_reaches_the_handler(tmp_path):
    handler = """
        import os
        from djl_python import Output

        def handle(inputs):
            return Output().add_as_json([os.environ["TIDE"], os.environ["HARBOUR"]])
    """
    folder = model_folder(tmp_path, "option.env=TIDE=high,HARBOUR=a=secret", handler)
    with Server(folder) as server:
        assert server.post({}).json() == ["high", "a=secret"]
        assert "a=secret" not in server.log
