"""Mixtures of experts: the layouts of their checkpoints, and what the proof makes of them."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollserve.backends.native.families import spec_of
from rollserve.backends.native.weights import Weights
from rollserve.config.settings import Settings
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.hardware import Hardware
from rollserve.loading.sliced import EXPERT_SIZE, SlicedCheckpoint
from rollserve.proof.backends.native import NativeBackend
from rollserve.proof.routing import median_error
from rollserve.weights.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.crowd import rungs
from tests.support.proving import info_for
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

FAMILIES = ["granitemoe", "mixtral", "qwen3_moe", "glm4_moe", "gpt_oss"]


def logits_of(folder):
    return greedy(native_runner(folder, make_ops()), random_prompts([20], 300), 2).logits


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it cannot save that layout")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_layout_of_transformers_5_serves_as_the_published_one_does(family, tmp_path):
    published = tiny.save(family, tmp_path)
    expected = logits_of(published)
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(published, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in Checkpoint(published).entries)
    np.testing.assert_array_equal(logits_of(published), expected)
    (attempt,) = info_for(published)["rungs"]
    assert {check["result"] for check in attempt["checks"]} == {"passed"}


def test_layers_for_multi_token_prediction_are_passed_over(tmp_path):
    expected = logits_of(folder := tiny.save("glm4_moe", tmp_path))
    edit_tensors(folder, lambda ts: ts.update({"model.layers.2.enorm.weight": torch.ones(72)}))
    np.testing.assert_array_equal(logits_of(folder), expected)
    assert rungs(info_for(folder)) == ["native tuned passed"]


@pytest.mark.parametrize(
    ("family", "config", "tensors", "message"),
    [
        ("granitemoe", {"num_local_experts": 4}, {}, r"unknown purpose: .*experts\.4"),
        ("mixtral", {"num_local_experts": 6}, {}, r"lacks tensors .*experts\.5"),
        ("gpt_oss", {"intermediate_size": 50}, {}, r"experts.* is \[100\]; its config implies"),
        ("gpt_oss", {"swiglu_limit": 9}, {}, "swiglu_limit=9"),
        ("mixtral", {"num_experts_per_tok": 6}, {}, "5 experts cannot be chosen from"),
        ("glm4_moe", {"n_group": 5}, {}, "12 experts cannot be chosen from"),
        ("qwen3_moe", {}, {"model.layers.0.mlp.experts.down_proj": (9, 72, 44)}, "are both"),
    ],
)
def test_what_does_not_add_up_is_declined(tmp_path, family, config, tensors, message):
    folder = tiny.save(family, tmp_path)
    tiny.edit_json(folder / "config.json", **config)
    edit_tensors(folder, lambda ts: ts.update({n: torch.ones(s) for n, s in tensors.items()}))
    with pytest.raises(UnsupportedModelError, match=message):
        native_runner(folder, make_ops())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_proof_needs_only_a_few_units_of_each_expert(family, tmp_path):
    sizes = {"intermediate_size": 20 * EXPERT_SIZE, "moe_intermediate_size": 20 * EXPERT_SIZE}
    whole = Checkpoint(tiny.save(family, tmp_path, **sizes))
    sliced = SlicedCheckpoint(whole, spec_of(whole.config), whole.config, [0, 1])
    assert sliced.entries.keys() == whole.entries.keys()
    assert sliced.num_parameters < whole.num_parameters / 5


def test_reading_one_expert_of_a_slice_copies_no_stack(tmp_path, monkeypatch):
    whole = Checkpoint(tiny.save("granitemoe", tmp_path))
    stored = {name: whole.read(name) for name in whole.entries}
    monkeypatch.setattr(whole, "read", stored.get)
    sliced = SlicedCheckpoint(whole, spec_of(whole.config), whole.config, [0, 1])
    assert all(sliced.read(name).data_ptr() == stored[name].data_ptr() for name in stored)


def test_a_fault_in_the_routing_kernel_is_caught(tmp_path, monkeypatch):
    experts = CpuOps.experts
    monkeypatch.setattr(CpuOps, "experts", lambda *arguments: experts(*arguments[:3]))  # no bias
    info = info_for(tiny.save("glm4_moe", tmp_path))
    assert rungs(info) == ["native tuned failed kernels", "native torch passed"]


@pytest.mark.parametrize(
    ("module", "in_place_of_it"),
    [
        ("layers.3.mlp.gate", "layers.4.mlp.gate"),
        ("layers.5.mlp.experts.7.down_proj", "layers.5.mlp.experts.6.down_proj"),
    ],
    ids=["the first router", "an expert of the last layer"],
)
def test_a_fault_after_three_dense_layers_is_caught(tmp_path, monkeypatch, module, in_place_of_it):
    folder = tiny.save("glm4_moe", tmp_path, num_hidden_layers=6, first_k_dense_replace=3)
    tensors, read = load_file(folder / "model.safetensors"), Weights.read_linear
    right, wrong = (tensors[f"model.{name}.weight"] for name in (module, in_place_of_it))

    def misread(self, block, spec):  # by its values, as a slice numbers its blocks afresh
        *others, last = read(self, block, spec)
        if last.weight[0, 0] == right[0, 0]:
            last = last._replace(weight=wrong[:, : spec.num_inputs])
        return [*others, last]

    monkeypatch.setattr(Weights, "read_linear", misread)
    assert rungs(info_for(folder))[:2] == [
        "native tuned failed reference",
        "native torch failed reference",
    ]


def test_near_ties_in_routing_fail_no_proof(tmp_path, monkeypatch):
    """Two experts have the same row in each router, and our rounding favours one or the other."""

    def tie(tensors):
        for name, tensor in tensors.items():
            if name.endswith("mlp.gate.weight"):
                tensor[1] = tensor[0]

    def outcomes():
        for lead in (1e-5, -1e-5):
            bias[0] = lead
            yield rungs(info_for(folder))[0]

    edit_tensors(folder := tiny.save("qwen3_moe", tmp_path), tie)
    experts, bias = CpuOps.experts, torch.zeros(9)
    monkeypatch.setattr(CpuOps, "experts", lambda *arguments: experts(*arguments[:3], bias))
    assert set(outcomes()) == {"native tuned passed"}
    monkeypatch.setattr("rollserve.proof.routing._without_near_ties", lambda tokens, _: tokens)
    assert "native tuned failed reference" in outcomes()


def test_inexact_batching_tolerates_a_row_that_was_routed_otherwise_but_not_most():
    expected = np.random.default_rng(0).normal(size=(5, 100))
    errors = []
    for rows in (slice(1), slice(3)):
        actual = expected.copy()
        actual[rows] *= 2
        errors.append(median_error(actual, expected))
    assert errors == [0, pytest.approx(1)]
    actual[0, 0] = np.nan
    assert median_error(actual, actual) == np.inf


def test_a_gpu_declines_experts(tmp_path):
    on_gpu = Hardware(TorchOps(torch.device("cuda")), None, 1, None)
    context = mock.Mock(hardware=on_gpu, checkpoint=Checkpoint(tiny.save("gpt_oss", tmp_path)))
    context.settings = Settings()
    with pytest.raises(
        UnsupportedModelError, match="GPU kernels for its attention sinks and experts"
    ):
        NativeBackend(context).prove(mock.MagicMock())
