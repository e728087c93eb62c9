"""Five ways in which other servers passed their health check and then failed a request."""

import pytest

from tests.support import remote, tiny
from tests.support.crowd import assert_serves_a_crowd, rungs, watched_folder
from tests.support.server import Server, at_once

SCHEDULER = "option.rolling_batch=scheduler\n"
TRUSTED = SCHEDULER + "option.trust_remote_code=true"
both_backends = pytest.mark.parametrize(
    ("properties", "candidate"),
    [("", "native"), (SCHEDULER, "paged")],
    ids=["native", "transformers"],
)
NOT_PAGED = "paged tuned declined reference"


def serve_a_crowd(folder, properties, oracle, env=None):
    with Server(watched_folder(folder, properties), env=env) as server:
        assert_serves_a_crowd(server, oracle)
        return server.info


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_f1_remote_code_whose_forward_takes_no_position_ids(tmp_path, backend):
    folder = remote.save("rw-7b", tmp_path)
    info = serve_a_crowd(folder, "" if backend == "native" else TRUSTED, remote.Oracle(folder))
    assert (info["family"], info["backend"]) == ("falcon", backend)
    if backend == "native":
        results = [
            check["result"] for check in info["rungs"][0]["checks"] if check["step"] == "reference"
        ]
        assert results == ["not run", "passed"]  # its own code, then transformers' Falcon
    else:  # it takes positions from the cache's length, which padding falsifies
        assert rungs(info) == [NOT_PAGED, "merged tuned failed batching", "one by one tuned passed"]


def test_f2_a_fused_multi_query_cache(tmp_path):
    folder = remote.save("fused", tmp_path)
    info = serve_a_crowd(folder, "option.trust_remote_code=true", remote.Oracle(folder))
    assert rungs(info) == ["native tuned declined load", NOT_PAGED, "merged tuned passed"]


@both_backends
def test_f2_gpt_bigcode_with_the_parameters_of_the_report(tmp_path, properties, candidate):
    folder = tiny.save("bigcode", tmp_path)
    oracle = tiny.Oracle(folder)
    parameters = {"stop": ["<|endoftext|>"], "temperature": 0.2, "top_p": 0.95, "top_k": 4}
    parameters |= {"do_sample": True, "num_beams": 1, "num_beam_groups": 1, "seed": 7}
    parameters |= {"repetition_penalty": 1.2, "min_new_tokens": 12, "num_return_sequences": 1}
    prompts = ["def fibonacci(n):", "import os", "class A:\n    def __init__(self):"]
    with Server(watched_folder(folder, properties)) as server:
        assert_serves_a_crowd(server, oracle)
        assert rungs(server.info) == [f"{candidate} tuned passed"]

        def ask(prompt, **changes):
            return server.generate(prompt, **parameters | changes)["generated_text"]

        assert at_once(ask, prompts, stagger=0.01) == [ask(prompt) for prompt in prompts]
        assert at_once(lambda prompt: ask(prompt, top_k=1), prompts, stagger=0.01) == [
            oracle.text(prompt, 30, repetition_penalty=1.2, min_new_tokens=12) for prompt in prompts
        ]


@both_backends
@pytest.mark.parametrize("variant", ["bloom", "neox"])
def test_f3_bloom_and_neox_need_no_flag_without_a_gpu(tmp_path, variant, properties, candidate):
    folder = tiny.save(variant, tmp_path)
    info = serve_a_crowd(folder, properties, tiny.Oracle(folder), {"CUDA_VISIBLE_DEVICES": ""})
    expected = [f"{candidate} tuned passed"]
    if (variant, candidate) == ("bloom", "paged"):  # which does not use the attention registry
        expected = [NOT_PAGED, "merged tuned passed"]
    assert (info["device"], rungs(info)) == ("cpu", expected)


@pytest.mark.parametrize(
    ("properties", "candidate"),
    [("", "native"), (TRUSTED, "merged")],
    ids=["native", "transformers"],
)
def test_f4_mpt_with_rotary_embeddings(tmp_path, properties, candidate):
    folder = remote.save("mpt-rope", tmp_path)
    info = serve_a_crowd(folder, properties, remote.Oracle(folder))
    assert rungs(info) == [NOT_PAGED] * (candidate == "merged") + [f"{candidate} tuned passed"]
    if candidate == "native":  # transformers' MPT has no rotary embeddings, so it is no reference
        (check,) = (c for c in info["rungs"][0]["checks"] if c["result"] == "not compared")
        assert "attn_config.rope=True" in check["detail"]


@both_backends
def test_f5_gpt2_streams_on_this_version_of_transformers(tmp_path, properties, candidate):
    """`make test-4.57` runs it on the other."""
    folder = tiny.save("gpt2", tmp_path)
    assert rungs(serve_a_crowd(folder, properties, tiny.Oracle(folder))) == [
        f"{candidate} tuned passed"
    ]
