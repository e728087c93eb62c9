"""Other engines and other hosts, for real on the CPU. `make test-scale` has their environment."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.limit_cases import send
from tests.support import hostile, tiny
from tests.support.crowd import assert_answers_as, assert_serves_a_crowd, watched_folder
from tests.support.field_table import unlisted
from tests.support.proving import token_ids
from tests.support.server import Server, model_folder, wait_for

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
# vLLM's CPU attention has no kernel for our usual tiny heads.
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


def test_a_wrapper_under_mpi_hands_its_ranks_to_the_engine(tiny_llama, tmp_path):
    properties = f"engine=MPI\noption.tensor_parallel_degree=2\noption.model_id={tiny_llama}"
    with Server(watched_folder(tmp_path, properties), env=QUIET) as server:
        assert (server.info["backend"], server.info["tensor_parallel_degree"]) == ("native", 2)
        assert_serves_a_crowd(server, tiny.Oracle(tiny_llama))


def test_deepspeed(tmp_path):
    weights = tiny.save("llama", tmp_path / "weights", **WIDE, intermediate_size=128)
    properties = f"engine=DeepSpeed\noption.tensor_parallel_degree=2\noption.model_id={weights}"
    with Server(watched_folder(tmp_path, properties), env=QUIET) as server:
        assert (server.info["backend"], server.info["tensor_parallel_degree"]) == (
            "deepspeed",
            2,
        ), server.log
        assert_serves_a_crowd(server, tiny.Oracle(weights))


def test_vllm_takes_what_native_declines(tmp_path):
    sizes = WIDE | {"num_hidden_layers": 2, "intermediate_size": 64, "max_position_embeddings": 256}
    folder = tiny.save(("olmo", sizes), tmp_path)
    model_folder(folder, "option.dtype=fp32\noption.enforce_eager=true\noption.max_logprobs=3")
    env = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    with Server(folder, env=QUIET | env) as server:
        assert [(r["backend"], r["result"]) for r in server.info["rungs"]] == [
            ("native", "declined"),
            ("vllm", "passed"),
        ], server.log
        assert_answers_as(server, oracle := tiny.Oracle(folder))
        details = server.generate("Gulls", decoder_input_details=True, top_n_tokens=2)["details"]
        ids = oracle.tokenizer.encode("Gulls")
        assert details["prefill"][1]["log_prob"] == pytest.approx(
            oracle.logprobs(ids)[0, ids[1]].item(), abs=1e-3
        )
        assert [top[0]["id"] for top in details["top_tokens"]] == oracle.tokens("Gulls", 30)
        long = {"max_new_tokens": 200, "ignore_eos_token": True}
        body = {"inputs": "Gulls", "parameters": long, "stream": True}
        with server.http.stream("POST", "/invocations", json=body) as response:
            lines = response.iter_lines()
            first = next(lines)
            os.kill(server.worker_pid, signal.SIGKILL)
            resumed = [json.loads(line)["token"]["id"] for line in (first, *lines)]
        assert resumed == oracle.tokens("Gulls", 200, eos_token_id=None)
        assert server.metric("resumed_requests_total") == 1
        assert server.generate("Gulls", guided_json={"enum": [[7]]}) == {"generated_text": "[7]"}
        assert send(server.url, hostile.DEEP_SCHEMA)[0] == 400
        assert server.generate("Gulls", user="ann") == server.generate("Gulls")
        before = server.metric("generated_tokens_total")
        with server.raw_post({"prompt": "A", "n": 64, "max_tokens": 250, "ignore_eos": True}):
            wait_for(lambda: server.metric("batch_size") == 31)
            server.generate("Gulls", max_new_tokens=4)
            assert server.metric("generated_tokens_total") - before < 31 * 250  # none has ended
        free = oracle.tokens("Gulls", 30)
        others = [i for i in range(tiny.VOCAB_SIZE) if i not in range(40, 90)]
        for given, meant in (
            ({"bad_words_ids": [free[2:4]], "suppress_tokens": free[6:7]}, None),
            ({"eos_token_id": free[4]}, None),
            ({"allowed_token_ids": list(range(40, 90))}, {"suppress_tokens": others}),
        ):
            actual = token_ids(server.generate("Gulls", **given, details=True))
            assert actual == oracle.tokens("Gulls", 30, **meant or given) != free
        for parameters, message in (
            ({"forced_eos_token_id": 5}, "not supported by vLLM"),
            ({"top_n_tokens": 4}, "max allowed: 3"),
            ({"typical_p": 0.5}, "not supported by vLLM"),
        ):
            assert message in server.post({"inputs": "a", "parameters": parameters}).json()["error"]


def test_the_table_of_fields_has_all_of_vllms():
    from vllm import SamplingParams
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    assert unlisted("chat", ChatCompletionRequest.model_fields) == set()
    assert unlisted("completions", CompletionRequest.model_fields) == set()
    assert unlisted("lmi", SamplingParams.__struct_fields__) == set()


def test_ray_serve(tiny_llama):
    command = [Path(sys.executable).with_name("serve"), "run", "rollserve.ray:app"]
    command += [f"model={tiny_llama}", "replicas=2", "cpus=0.5", "option.max_model_len=200"]
    with Server(command=command, env=QUIET, wait=False) as server:
        server.wait_for_log("Application 'default' is ready")
        server.url = "http://127.0.0.1:8000"
        assert server.info["max_model_len"] == 200
        assert_answers_as(server, tiny.Oracle(tiny_llama))
        body = {
            "inputs": "Gulls",
            "parameters": {"max_new_tokens": 150, "ignore_eos_token": True},
            "stream": True,
        }
        with server.http.stream("POST", "/invocations", json=body) as response:
            assert len(list(response.iter_raw())) > 1


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def test_two_ranks_in_two_network_namespaces(tiny_llama):
    """This one is the first, and a cable joins it to the second."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as keeper:
        wait_for(lambda: Path(f"/proc/{keeper.pid}/comm").read_text() == "cat\n")
        there = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
        ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", keeper.pid)
        for prefix, cable, address in (([], "near", "10.7.0.1/24"), (there, "far", "10.7.0.2/24")):
            for command in (
                f"addr add {address} dev {cable}",
                f"link set {cable} up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *command.split()], check=True)

        def host(rank, prefix):
            launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {rank}"
            launcher += " --master-addr 10.7.0.1 --no-python"
            serve = [
                Path(sys.executable).with_name("rollserve"),
                "serve",
                tiny_llama,
                "--port",
                "0",
            ]
            return Server(
                command=[*prefix, sys.executable, *launcher.split(), *serve],
                env=QUIET,
                wait=not rank,
            )

        with host(1, there) as second, host(0, []) as first:
            assert first.info["tensor_parallel_degree"] == 2
            assert_answers_as(first, oracle := tiny.Oracle(tiny_llama))
            os.kill(int(re.findall(r"Rank 1 is process (\d+)", second.log)[-1]), 9)
            first.wait_for_log("has taken over")
            assert_answers_as(first, oracle)
