"""The proof, the graphs and the ranks, on tiny models. These need a GPU."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

from rollserve.backends.native.shard import Shard
from rollserve.kernels.triton.ops import TritonOps
from tests.gpu.conftest import DEVICE, ON_GPU
from tests.support import tiny
from tests.support.proving import engine_for
from tests.support.server import Server, at_once
from tests.support.stepping import assert_matches_oracle, random_prompts

pytestmark = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")

FAMILIES = [
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi", "phi3", "starcoder2",
    "gpt2", "bigcode", "gptj", "neox", "bloom", "falcon-7b", "falcon-40b", "falcon-rw",
    "mpt", "opt", "olmo2",
]  # fmt: skip
ONE_CARD = ":".join([str(Path(__file__).with_name("one_card")), *sys.path])
SMALL = {"max_rolling_batch_size": 16, "max_rolling_batch_prefill_tokens": 16, "fallback": False}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_proof_passes_with_graphs(family, tmp_path):
    # Our tiny models' wide weights make bf16 far less steady than it is in any trained model.
    with engine_for(tiny.save(family, tmp_path), dtype="fp16", max_model_len=64, **SMALL) as (
        _,
        info,
    ):
        assert info["kernels"] == "triton"
        assert "6 CUDA graphs against eager steps" in [
            c["detail"] for c in info["rungs"][0]["checks"]
        ]


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_graphs_match_transformers(family, tmp_path):
    with engine_for(tiny.save(family, tmp_path), dtype="fp32", max_model_len=128) as (started, _):
        prompts = random_prompts(range(1, 90, 3), tiny.VOCAB_SIZE)
        assert_matches_oracle(started.runner, tiny.Oracle(tmp_path), prompts, 30, every=1)


def test_two_ranks_sample_on_the_device(tiny_llama):
    """Both share this card, which NCCL refuses, so they sum over gloo."""
    oracle, prompts = tiny.Oracle(tiny_llama), ["The ferry", "Nobody on board spoke", "A"]
    env = {"PYTHONPATH": ONE_CARD, "OPTION_DTYPE": "fp32", "OPTION_MAX_ROLLING_BATCH_SIZE": "4"}
    with Server(tiny_llama, "--num-shard", 2, env=env) as server:
        assert (server.info["kernels"], server.info["tensor_parallel_degree"]) == ("triton", 2)
        options = {"max_new_tokens": 20, "repetition_penalty": 1.3}
        replies = at_once(lambda prompt: server.generate(prompt, **options), prompts)
    texts = [reply["generated_text"] for reply in replies]
    assert texts == [oracle.text(prompt, **options) for prompt in prompts]


def test_two_ranks_serve_in_bf16(tmp_path):
    folder = tiny.save("llama", tmp_path, torch.bfloat16)
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
    ).save_pretrained(folder)  # narrow weights, on which bf16 is steady
    env = {"PYTHONPATH": ONE_CARD, "OPTION_MAX_ROLLING_BATCH_SIZE": "4"}
    with Server(folder, "--num-shard", 2, env=env) as server:
        assert (server.info["kernels"], server.info["tensor_parallel_degree"]) == ("triton", 2)
        reply = server.generate("The ferry", min_new_tokens=9, max_new_tokens=9, details=True)
    assert reply["details"]["generated_tokens"] == 9


def test_nccl_sums_over_one_rank():
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        x = torch.randn(3, 64, device=DEVICE)
        summed = Shard(0, 1, torch.distributed.all_reduce).sum_over_ranks(
            x.clone(), TritonOps(DEVICE)
        )
        assert torch.equal(summed, x)
    finally:
        torch.distributed.destroy_process_group()
