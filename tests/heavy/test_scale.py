"""Other engines and other hosts, for real on the CPU. `make test-scale` has their environment."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import tiny
from tests.support.crowd import assert_answers_as, assert_serves_a_crowd, watched_folder
from tests.support.server import Server, wait_for

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "CUDA_VISIBLE_DEVICES": ""}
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
