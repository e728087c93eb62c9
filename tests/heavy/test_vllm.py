"""What is particular to the vLLM backend, on its CPU build. The other suites run on it too."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from benchmarks.limit_cases import send
from tests.images.families import VisionOracle, asking
from tests.images.test_families import GREEDY, PROMPTS, assert_is_transformers
from tests.support import hostile, tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as
from tests.support.field_table import unlisted
from tests.support.proving import token_ids
from tests.support.server import Server, at_once, is_gone, model_folder, refusal, run, wait_for

ENV = {
    "PYTHONPATH": str(Path(__file__).parents[1] / "support" / "on_vllm"),
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "OPTION_DTYPE": "fp32",
    "OPTION_ENFORCE_EAGER": "true",
    "OPTION_KV_CACHE_MEMORY_BYTES": "64MiB",
}
# vLLM's CPU attention has no kernel for our usual tiny heads.
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
LONG = {"max_new_tokens": 200, "ignore_eos_token": True}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), **WIDE, intermediate_size=128)


@pytest.fixture(scope="module")
def oracle(weights):
    return tiny.Oracle(weights)


def serving(weights, folder, env=None, handler=None, **options):
    options = {"model_id": weights, "rolling_batch": "vllm", "fallback": "false"} | options
    properties = "\n".join(f"option.{key}={value}" for key, value in options.items())
    return Server(model_folder(folder, properties, handler), env=ENV | (env or {}))


def assert_keeps_to_every_rule(server, oracle, prompt="Gulls"):
    free = oracle.tokens(prompt, 30)
    others = [i for i in range(tiny.VOCAB_SIZE) if i not in range(40, 90)]
    many = [[i, i + 1] for i in range(2, 300)]  # more than vLLM's own bad words may be
    cases = (
        ({"bad_words_ids": [free[2:4], *many], "suppress_tokens": free[6:7]}, None),
        ({"eos_token_id": free[4]}, None),
        ({"eos_token_id": free[4], "min_new_tokens": 9}, None),
        ({"begin_suppress_tokens": free[:1]}, None),
        ({"forced_eos_token_id": 5}, None),
        ({"no_repeat_ngram_size": 1}, None),
        ({"allowed_token_ids": list(range(40, 90))}, {"suppress_tokens": others}),
    )
    replies = at_once(lambda case: server.generate(prompt, **case[0], details=True), cases)
    for reply, (given, meant) in zip(replies, cases, strict=True):
        assert token_ids(reply) == oracle.tokens(prompt, 30, **meant or given) != free, given
    assert server.generate(prompt, guided_json={"enum": [[7]]}) == {"generated_text": "[7]"}
    dead_end = {"guided_regex": "ab", "bad_words": ["b", "ab"]}
    assert "leave no token" in server.post({"inputs": prompt, "parameters": dead_end}).text


def test_it_takes_what_native_declines(tmp_path):
    sizes = WIDE | {"num_hidden_layers": 2, "intermediate_size": 64, "max_position_embeddings": 256}
    with Server(folder := tiny.save(("olmo", sizes), tmp_path), env=ENV) as server:
        rungs = [(r["backend"], r["result"]) for r in server.info["rungs"]]
        assert rungs == [("native", "declined"), ("vllm", "passed")], server.log
        assert server.info["max_batch_size"] == 128  # as `vllm serve` has it on a CPU
        assert_answers_as(server, tiny.Oracle(folder))


class TestOneServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, weights, tmp_path_factory):
        options = {
            "max_logprobs": 3,
            "block_size": 32,
            "disable_cascade_attn": "true",
            "num_gpu_blocks_override": 25,
            "max_num_seqs": 8,
            "enable_lora": "true",
            "max_lora_rank": 8,
            "data_parallel_size": 2,
            "blok_size": 9,
            "speculative_length": 3,
            "speculative_config.method": "ngram",
            "logits_processors": "vllm_faults:Faults",  # which slows its steps enough to watch them
        }
        folder = tmp_path_factory.mktemp("one")
        with serving(weights, folder, {"STEP_SECONDS": "0.005"}, **options) as server:
            server.folder = folder
            yield server

    def test_engine_arguments_are_passed_on_and_other_keys_are_named(self, server):
        assert (server.metric("kv_blocks"), server.info["max_batch_size"]) == (24, 8)
        too_many = server.post({"inputs": "a", "parameters": {"top_n_tokens": 4}})
        assert "max allowed: 3" in too_many.json()["error"]
        _, speculation, typo, parallel = server.info["warnings"]
        assert "does not speculate on a CPU" in speculation
        assert "option.data_parallel_size is not passed on" in parallel
        assert "The nearest is option.block_size" in typo

    def test_rules_and_grammars(self, server, oracle):
        assert_keeps_to_every_rule(server, oracle)
        assert send(server.url, hostile.DEEP_SCHEMA)[0] == 400

    def test_typical_p_and_temperatures_beyond_vllms(self, server, oracle):
        logprobs = oracle.logprobs(oracle.tokenizer.encode("Gulls"))[-1]
        entropy = torch.special.entr(logprobs.exp()).sum()
        for given, expected in (
            ({"typical_p": 1e-6}, (logprobs + entropy).abs().argmin()),
            ({"temperature": 1e-7}, logprobs.argmax()),
            ({"temperature": 50, "top_k": 1}, logprobs.argmax()),
        ):
            reply = server.generate("Gulls", **given, do_sample=True, details=True)
            assert token_ids(reply)[0] == expected

    def test_only_a_caller_with_the_same_name_hits_the_prefix_cache(self, server):
        before = server.metric("prefix_cache_tokens_total")
        for user in ("ann", "bo", "ann"):
            server.post({"prompt": [9] * 40, "max_tokens": 1, "user": user})
        wait_for(lambda: server.metric("prefix_cache_tokens_total") > before)
        assert server.metric("prefix_cache_tokens_total") == before + 32

    @pytest.mark.parametrize("options", [{}, {"frequency_penalty": 0.5, "temperature": 1}])
    def test_a_wide_request_gives_places_up_and_loses_nothing(self, server, oracle, options):
        """Its 8 sequences also need more blocks than there are, so vLLM preempts some itself."""
        wide = {"prompt": "A", "n": 16, "max_tokens": 200, "ignore_eos": True, "seed": 1}
        wide |= {"temperature": 0} | options
        alone = server.post(wide).json()["choices"]
        wait_for(lambda: server.metric("batch_size") == 0)
        before = server.metric("generated_tokens_total")
        with ThreadPoolExecutor() as pool:
            crowded = pool.submit(server.post, wide)
            wait_for(lambda: server.metric("generated_tokens_total") > before + 16)
            small = server.generate("Gulls", max_new_tokens=4)
            assert server.metric("generated_tokens_total") - before < 8 * 100
            wait_for(lambda: server.metric("waiting_sequences") > 0)
        assert small["generated_text"] == oracle.text("Gulls", 4)
        assert crowded.result().json()["choices"] == alone
        assert server.metric("preemptions_total") > 0

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"r": 16}, "Raise option.max_lora_rank"),
            ({"modules_to_save": ["lm_head"]}, "its own lm_head, which vLLM cannot serve"),
            ({"target_modules": ["q_proj", "lm_head"]}, "its own lm_head, which vLLM cannot serve"),
            ({"use_dora": True}, "not plain LoRA"),
            ({"other_base": {"hidden_size": 64}}, "Check its base model"),
            ({"other_base": {"num_hidden_layers": 3}}, "It changes model.layers.2"),
        ],
    )
    def test_an_adapter_that_vllm_would_serve_wrongly_is_refused(
        self, server, weights, tmp_path, options, reason
    ):
        if other := options.pop("other_base", None):
            weights = tiny.save("llama", tmp_path, **WIDE | other, intermediate_size=128)
        save_adapter(weights, source := server.folder / tmp_path.name, **options)
        reply = server.post({"name": "bad", "src": str(source)}, "/adapters")
        assert (reply.status_code, reason in reply.text) == (424, True), reply.text

    def test_a_core_that_is_killed_while_idle_is_replaced(self, server, oracle):
        children = psutil.Process(server.worker_pid).children()
        (core,) = (child for child in children if "EngineCore" in " ".join(child.cmdline()))
        core.kill()
        server.wait_for_log("has taken over")
        assert server.generate("Gulls")["generated_text"] == oracle.text("Gulls", 30)


AS_ON_A_GPU = """
    from rollserve.backends.vllm import environment
    from rollserve.model import handle

    environment.prepare()
    from rollserve.backends.vllm import arguments

    arguments.can_speculate = lambda: True
"""


@pytest.mark.parametrize("method", ["ngram", "draft model"])
def test_speculation_changes_no_reply(weights, oracle, tmp_path, method):
    options = {"speculative_draft_model": weights} if method == "draft model" else {}
    mended = {"handler": AS_ON_A_GPU, "worker_extension_cls": "vllm_mends.Mends"}
    with serving(weights, tmp_path, speculative_length=3, **mended, **options) as server:
        assert server.info["speculative_length"] == 3
        assert server.info["draft_model"] == (str(weights) if options else None)
        assert_answers_as(server, oracle)
        # Each row of a pattern that repeats has drafts, under a mask that they must keep to.
        reply = server.generate("abc " * 9, guided_regex="(abc ){7}xyz", max_new_tokens=60)
        assert reply["generated_text"] == "abc " * 7 + "xyz"
        assert_keeps_to_every_rule(server, oracle, "abc " * 9)
        wait_for(lambda: server.metric("accepted_draft_tokens_total") > 0)
        assert server.metric("draft_tokens_total") >= server.metric("accepted_draft_tokens_total")


def test_a_pipeline_of_two_stages_and_its_death(weights, oracle, tmp_path):
    # The CPU build makes the buffers between stages only if it compiles the model.
    compiled = {"OPTION_ENFORCE_EAGER": "false"}
    with serving(weights, tmp_path, compiled, pipeline_parallel_degree=2) as server:
        assert server.info["pipeline_parallel_degree"] == 2
        assert_answers_as(server, oracle)
        assert_keeps_to_every_rule(server, oracle)
        processes = psutil.Process(server.worker_pid).children(recursive=True)
        body = {"inputs": "Gulls", "parameters": LONG, "stream": True}
        with server.http.stream("POST", "/invocations", json=body) as response:
            lines = response.iter_lines()
            first = next(lines)
            os.kill(server.worker_pid, signal.SIGKILL)
            resumed = [json.loads(line)["token"]["id"] for line in (first, *lines)]
        assert resumed == oracle.tokens("Gulls", 200, eos_token_id=None)
        assert server.metric("resumed_requests_total") == 1
        assert len(processes) >= 3
        assert all(is_gone(process.pid) for process in processes)  # or they would keep the GPUs


def test_images_are_passed_on(tmp_path):
    (weights := tmp_path / "weights").mkdir()
    oracle = VisionOracle("idefics3", weights, **WIDE, intermediate_size=128)
    with serving(weights, tmp_path) as server:
        assert server.info["max_images"] == 16, server.log
        replies = at_once(
            lambda parts: server.post(GREEDY | {"messages": asking(*parts)}).json(), PROMPTS * 2
        )
    for reply, parts in zip(replies, PROMPTS * 2, strict=True):
        assert_is_transformers(reply, oracle.reply(*parts))


def test_an_argument_that_vllm_refuses_stops_start_up(weights, tmp_path):
    properties = f"option.model_id={weights}\noption.rolling_batch=vllm\noption.block_size=wide"
    log = refusal(model_folder(tmp_path, properties), env=ENV)
    assert "vLLM does not accept option.block_size: invalid" in log


def test_each_kind_of_argument_is_parsed():
    from rollserve.backends.vllm.options import engine_options, parse_options

    properties = {
        "async_scheduling": "False",
        "aggregate_engine_logging": "false",
        "enable_expert_parallel": "TRUE",
        "cudagraph_capture_sizes": "[1, 2]",
        "lora_target_modules": "q_proj, v_proj",
        "media_io_kwargs": '{"image": {"a": 2}}',
        "compilation_config.cudagraph_num_of_warmups": "3",
        "cpu_offload_gb": "1.5",
        "model": "another",
        "colour": "red",
    }
    parsed = parse_options(engine_options(properties))
    assert parsed.pop("compilation_config").cudagraph_num_of_warmups == 3
    assert parsed == {
        "async_scheduling": False,
        "aggregate_engine_logging": False,
        "enable_expert_parallel": True,
        "cudagraph_capture_sizes": [1, 2],
        "lora_target_modules": ["q_proj", "v_proj"],
        "media_io_kwargs": {"image": {"a": 2}},
        "cpu_offload_gb": 1.5,
    }


@pytest.mark.parametrize("rows", [[5, 2], [5, 5, 2, 2, 2]], ids=["plain", "with drafts"])
def test_the_processor_for_gpus_changes_only_its_own_rows(rows):
    """Its model runner needs Triton's kernels, so here it is called as that would call it."""
    from vllm.v1.worker.gpu.sample import logits_processor as theirs

    from rollserve.backends.vllm import processors

    chosen = processors.for_config(SimpleNamespace(use_v2_model_runner=True))
    (load,) = theirs.loader._load_v2_logitsprocs([chosen])
    processor = load(None, None)
    top_1 = SimpleNamespace(extra_args={processors.TRUNCATION: [3.0, 1, 1.0, 0.0, 1.0]})
    assert [processor.add_request(slot, top_1) for slot in (2, 5)] == [True, True]
    assert not processor.add_request(5, SimpleNamespace(extra_args=None))  # the slot's next user
    context = theirs.LogitsContext(torch.tensor(rows), None, np.array([5, 2]), *[None] * 4)
    logits = processor.apply(torch.rand(len(rows), 9), context)
    assert logits.isfinite().sum(1).tolist() == [1 if slot == 2 else 9 for slot in rows]


AWS_HANDLER = """
    import uuid
    import model_hosting_container_standards.sagemaker as standards
    from fastapi import Request
    from fastapi.responses import JSONResponse
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    @standards.custom_invocation_handler
    async def invoke(request: Request):
        body, engine = await request.json(), request.app.state.engine_client
        kind = RequestOutputKind[body.pop("kind", "CUMULATIVE")]
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, output_kind=kind)
        try:
            outputs = [o async for o in engine.generate(body["prompt"], params, str(uuid.uuid4()))]
        except ValueError as error:
            return JSONResponse({"error": str(error)}, 400)
        return [[o.outputs[0].text, list(o.outputs[0].token_ids), o.finished] for o in outputs]
"""


def test_a_handler_for_awss_container_generates_by_the_engine_client(weights, oracle, tmp_path):
    env = {"SM_VLLM_BLOCK_SIZE": "32", "SM_VLLM_MAX_NUM_SEQS": "4", "SM_VLLM_LOAD_FORMAT": "auto"}
    text, ids = oracle.text("Gulls", 8), oracle.tokens("Gulls", 8)
    with serving(weights, tmp_path, env, AWS_HANDLER) as server:
        assert (server.info["backend"], server.info["max_batch_size"]) == ("vllm", 4)
        kinds = ("CUMULATIVE", "FINAL_ONLY", "DELTA")
        growing, final, deltas = at_once(
            lambda kind: server.post({"prompt": "Gulls", "kind": kind}).json(), kinds
        )
        assert [growing[-1]] == final == [[text, ids, True]]
        assert [len(token_ids) for _, token_ids, _ in growing] == list(range(1, 9))
        assert "".join(delta[0] for delta in deltas) == text
        by_ids = {"prompt": {"prompt_token_ids": oracle.tokenizer.encode("Gulls")}}
        assert server.post(by_ids).json() == growing
        assert server.post({"prompt": "Gulls " * 999}).status_code == 400


def test_the_gpu_check_has_stages_for_it(tmp_path):
    stages = ["--stage", "vllm", "--stage", "vllm-throughput"]
    done = run("gpu-check", "--rehearse", *stages, "--json", tmp_path / "out.json", env=ENV)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in (tmp_path / "out.json").read_text()


def test_the_table_of_fields_has_all_of_vllms():
    from vllm import SamplingParams
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    assert unlisted("chat", ChatCompletionRequest.model_fields) == set()
    assert unlisted("completions", CompletionRequest.model_fields) == set()
    assert unlisted("lmi", SamplingParams.__struct_fields__) == set()
