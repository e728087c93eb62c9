"""Checkpoints as people store them; and those that must be declined, never misread."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve.errors import StartupError, UnsupportedModelError
from rollserve.weights.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.stepping import (
    assert_matches_oracle,
    greedy,
    make_ops,
    native_runner,
    random_prompts,
)

PROMPTS = random_prompts([20], tiny.VOCAB_SIZE)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def logits(folder, dtype=None):
    return greedy(native_runner(folder, make_ops(), dtype), PROMPTS, 2).logits[0]


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_lose_nothing_more(tiny_llama, tmp_path, dtype):
    folder = tiny.save("llama", tmp_path, dtype)
    assert_matches_oracle(native_runner(folder, make_ops()), tiny.Oracle(folder), PROMPTS)
    np.testing.assert_array_equal(logits(tiny_llama, dtype), logits(folder))
    np.testing.assert_array_equal(logits(folder, torch.float16), logits(folder))


def test_shards(tiny_llama, folder):
    (folder / "model.safetensors").unlink()
    tiny.Oracle(tiny_llama).model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(logits(folder), logits(tiny_llama))


@pytest.mark.parametrize("zipped", [True, False], ids=["today's", "before torch 1.6"])
def test_a_pickle(tiny_llama, folder, zipped):
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits(folder), logits(tiny_llama))


def test_a_pickle_cannot_run_code(folder):
    class Payload:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="Cannot read"):
        logits(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "wte.weight"]])
def test_a_tied_matrix_under_either_name(tmp_path, names):
    folder = tiny.save("gpt2", tmp_path)
    expected = logits(folder)

    def rename(tensors):
        tied = tensors.pop("transformer.wte.weight")
        return tensors | {name: tied.clone() for name in names}

    edit_tensors(folder, rename)
    np.testing.assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model_type": "wombat"}, "model_type is 'wombat'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"intermediate_size": 99}, r"\[100, 72\]; its config implies \[99, 72\]"),
        ({"attention_bias": True}, "lacks .*k_proj.bias"),
        ({"num_hidden_layers": 1}, "unknown purpose: layers.1."),
        ({"hidden_size": None}, "no hidden_size"),
    ],
)
def test_a_config_that_we_do_not_implement_is_declined_by_name(folder, values, reason):
    tiny.edit_json(folder / "config.json", **values)
    with pytest.raises(UnsupportedModelError, match=reason):
        logits(folder)


def test_integer_weights_are_declined(folder):
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["lm_head.weight"].to(torch.int8)})
    with pytest.raises(UnsupportedModelError, match=r"lm_head\.weight is quantised"):
        logits(folder)


def test_a_file_cut_short_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors.*download it again"):
        logits(folder)


def test_every_eos_of_every_config_counts(folder):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert Checkpoint(folder).eos_token_ids == {tiny.EOS, 7, 9}
    (folder / "generation_config.json").unlink()
    assert Checkpoint(folder).eos_token_ids == {tiny.EOS}
