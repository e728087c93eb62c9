"""Each format as its library writes it, against transformers on its dequantised weights."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve.errors import StartupError
from rollserve.proof.error import relative_error
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.decoded import open_checkpoint
from tests.quantized import writers
from tests.scale.test_shards import InThreads
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as
from tests.support.proving import info_for
from tests.support.server import Server
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "intermediate_size": 384}
SIZES["moe_intermediate_size"] = 128
PROMPTS = random_prompts([3, 30], tiny.VOCAB_SIZE)
CASES = [
    *((name, "gpt_oss" if name == "MXFP4" else "llama") for name in writers.WRITERS),
    *(
        (name, "mixtral")
        for name in ("GPTQ activation order", "block FP8", "compressed-tensors NVFP4")
    ),
    ("AWQ", "qwen3_moe"),
    ("compressed-tensors W4A16", "phi3"),  # whose projections are fused
    ("NF4", "granite"),  # which has biases
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, variant="llama"):
        return writers.save(name, variant, tmp_path_factory.mktemp("format"), **SIZES)

    return save


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_the_weights_and_the_logits_are_the_librarys(saved, name, variant):
    folder, plain = saved(name, variant)
    ours, theirs = open_checkpoint(folder), open_checkpoint(plain)
    for key in theirs.entries:
        # To fp32's rounding, where scales are multiplied in another order.
        torch.testing.assert_close(ours.read(key).float(), theirs.read(key), rtol=3e-7, atol=0)
    oracle = tiny.Oracle(plain)
    trace = greedy(native_runner(folder, make_ops()), PROMPTS, 4)
    for prompt, logits in zip(PROMPTS, trace.logits, strict=True):
        expected = oracle.logits(prompt + logits.argmax(1)[:-1].tolist())[len(prompt) - 1 :]
        assert relative_error(logits, expected) < 1e-3


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_it_is_proved_against_transformers_and_stays_in_low_bits(saved, name, variant):
    folder, plain = saved(name, variant)
    info = info_for(folder, fallback=False, dtype="fp32", quantize=Checkpoint(folder).quantized_by)
    assert (info["backend"], info["warnings"]) == ("native", [])
    assert info["quantize"]
    checks = [check["detail"] for check in info["rungs"][0]["checks"]]
    assert any("ForCausalLM of transformers" in detail for detail in checks)
    assert info["parameters"] == pytest.approx(open_checkpoint(plain).num_parameters, rel=0.01)
    assert info["memory"]["weights"] < 1.3 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_mixed_precision_is_the_same_in_any_batch_and_two_ranks_add_up(saved, name, variant):
    folder, _ = saved(name, variant)
    runner = native_runner(folder, make_ops(mixed=True))
    together = greedy(runner, PROMPTS, 3, every=1, budget=7).logits
    for prompt, logits in zip(PROMPTS, together, strict=True):
        np.testing.assert_array_equal(logits, greedy(runner, [prompt], 3).logits[0])
    whole = greedy(native_runner(folder, make_ops("torch")), PROMPTS, 2).logits
    np.testing.assert_allclose(greedy(InThreads(folder, 2), PROMPTS, 2).logits, whole, atol=2e-4)


def test_a_qlora_fine_tune_finds_its_base(saved, tmp_path):
    folder, plain = saved("NF4 nested")
    oracle = save_adapter(
        plain, tmp_path, target_modules=["q_proj", "v_proj"], layers_to_transform=[1]
    )
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(folder))
    with Server(tmp_path, "--dtype", "fp32", "--quantize", "bitsandbytes") as server:
        assert_answers_as(server, oracle)
        assert (server.info["quantize"], server.info["warnings"]) == ("NF4", [])


@pytest.mark.parametrize("name", ["GPTQ activation order", "compressed-tensors mixed"])
def test_a_fine_tune_is_served_on_two_ranks(saved, tmp_path, name):
    folder, plain = saved(name)
    oracle = save_adapter(plain, tmp_path)
    env = {"HF_MODEL_ID": str(folder), "OPTION_TENSOR_PARALLEL_DEGREE": "2"}
    with Server(tmp_path, "--dtype", "fp32", env=env) as server:
        assert_answers_as(server, oracle)
        assert (server.info["tensor_parallel_degree"], server.info["warnings"]) == (2, [])


def test_an_adapter_that_needs_merging_is_refused(saved, tmp_path):
    folder, plain = saved("NF4")
    save_adapter(plain, tmp_path, use_dora=True)
    with pytest.raises(StartupError, match=r"(?s)base in bitsandbytes.*dora.*original base"):
        info_for(tmp_path, model_id=str(folder))


def test_it_is_never_rounded_again(saved):
    folder, _ = saved("AWQ")
    again = greedy(native_runner(folder, make_ops(), bits=4), PROMPTS, 1).logits
    np.testing.assert_array_equal(
        again, greedy(native_runner(folder, make_ops()), PROMPTS, 1).logits
    )
    for other in ("int4", "gptq"):
        assert "not rounded again" in info_for(folder, quantize=other)["warnings"][0]
    assert not info_for(folder, quantize="awq")["warnings"]


def test_the_settings_may_have_their_early_name(saved, tmp_path):
    shutil.copytree(saved("compressed-tensors W4A16")[0], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert (
        info_for(tmp_path)["quantize"] == info_for(saved("compressed-tensors W4A16")[0])["quantize"]
    )


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("AWQ", {"version": "gemv"}, "version='gemv'"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("block FP8", {"weight_block_size": [128, 128]}, "weight_scale_inv is"),
        (
            "compressed-tensors W4A16",
            {"transform_config": {"config_groups": 1}},
            "transform_config",
        ),
        (
            "compressed-tensors FP8",
            {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24",
        ),
        ("ModelOpt NVFP4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_variant_that_we_cannot_read_is_refused_by_name(saved, name, settings, words):
    folder, _ = saved(name)
    overrides = {"quantization_config": open_checkpoint(folder).quantization | settings}
    with pytest.raises(StartupError, match=f"{words}.*Serve the original checkpoint"):
        info_for(folder, hf_overrides=json.dumps(overrides))


def test_the_second_gptq_format_stores_zero_points_as_they_are(saved, tmp_path):
    folder, plain = saved("GPTQ")
    tensors = load_file(folder / "model.safetensors")
    zeros = {name: tensor + 0x11111111 for name, tensor in tensors.items() if "qzeros" in name}
    save_file(tensors | zeros, tmp_path / "model.safetensors")
    config = open_checkpoint(folder).config
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (tmp_path / "config.json").write_text(json.dumps(config))
    name = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(open_checkpoint(tmp_path).read(name), open_checkpoint(plain).read(name))
