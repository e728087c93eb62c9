"""Which candidate serves which checkpoint, and what is refused."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve.backends.native import families
from rollserve.backends.native.blocks import Sequential
from rollserve.backends.native.layers import attention
from rollserve.engine.runner import SampleParams
from rollserve.errors import StartupError
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.hardware import Hardware
from rollserve.proof.error import relative_error
from tests.support import remote, tiny
from tests.support.crowd import rungs
from tests.support.proving import info_for
from tests.support.stepping import make_ops


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def references(info):
    return [check for check in info["rungs"][-1]["checks"] if check["step"] == "reference"]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_every_native_family_passes_its_proof_against_a_real_reference(tmp_path, variant):
    info = info_for(tiny.save(variant, tmp_path))
    assert rungs(info) == ["native tuned passed"]
    assert {check["result"] for check in references(info)} == {"passed"}


def test_the_slice_is_shallow_and_still_has_each_kind_of_layer(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 7, "sliding_window_pattern": 6, "sliding_window": 200}
    folder = tiny.save("gemma3", tmp_path, vocab_size=1000, **sizes)
    assert references(info_for(folder))[0]["detail"].startswith("3 layers against Gemma3")
    real = attention.AttentionParams
    monkeypatch.setattr(
        attention, "AttentionParams", lambda *a, **k: real(*a, **k | {"window": None})
    )
    assert rungs(info_for(folder))[0] == "native tuned failed reference"


def test_a_block_that_differs_in_any_way_is_compared(tmp_path, monkeypatch):
    """The family wrongly gives the fourth block of six another activation."""
    llama = families.FAMILIES["llama"]

    def describe(config):
        blocks = list((spec := llama.describe(config)).blocks)
        for first, second in (block.branches for block in blocks[3:4]):
            mlp = replace(second.layer, activation="relu")
            blocks[3] = Sequential(first, second._replace(layer=mlp))
        return replace(spec, blocks=blocks)

    monkeypatch.setitem(families.FAMILIES, "llama", replace(llama, describe=describe))
    info = info_for(tiny.save("llama", tmp_path, num_hidden_layers=6))
    assert rungs(info)[0] == "native tuned failed reference"
    assert info["rungs"][0]["reason"].startswith("4 layers against")


@pytest.mark.parametrize("rolling_batch", ["auto", "scheduler"])
@pytest.mark.parametrize("ignored", ["temperature", "top_k", "top_p", "min_p", "uniform"])
def test_a_sampling_kernel_that_ignores_a_parameter_never_serves(
    folder, monkeypatch, rolling_batch, ignored
):
    default = {ignored: SampleParams._field_defaults[ignored]}
    kernels = make_ops().kernels
    sample_rows = kernels.sample_rows
    monkeypatch.setattr(
        kernels,
        "sample_rows",
        lambda logits, rows, cases: sample_rows(
            logits, rows, [case._replace(**default) for case in cases]
        ),
    )
    info = info_for(folder, rolling_batch=rolling_batch)
    first, second = ("native", "native") if rolling_batch == "auto" else ("paged", "merged")
    assert rungs(info) == [f"{first} tuned failed kernels", f"{second} torch passed"]
    assert "sampling against its reference" in info["rungs"][0]["reason"]


def test_a_scaling_that_depends_on_length_is_proved_at_the_length_served(tmp_path, monkeypatch):
    folder = tiny.save("rope-dynamic", tmp_path)
    info = info_for(folder, max_model_len=1000)
    assert (rungs(info), info["max_model_len"]) == (["native tuned passed"], 1000)
    assert "more than the 256 positions" in info["warnings"][0]
    unscaled = lambda self, rope, length: rope.periods().reciprocal()  # noqa: E731
    monkeypatch.setattr("rollserve.backends.native.layers.positions.Dynamic.frequencies", unscaled)
    with pytest.raises(StartupError, match="over the limit"):
        info_for(folder, max_model_len=1000, fallback=False)


@pytest.mark.parametrize("backend", ["native", "scheduler"])
@pytest.mark.parametrize("max_model_len", [2, 17])
def test_the_probes_fit_any_context(tmp_path, backend, max_model_len):
    info = info_for(tiny.save("gpt2", tmp_path), rolling_batch=backend, max_model_len=max_model_len)
    assert (len(info["rungs"]), info["max_model_len"]) == (1, max_model_len)


@pytest.mark.parametrize("backend", ["native", "scheduler"])
def test_learned_positions_have_an_end(tmp_path, backend):
    with pytest.raises(
        StartupError, match=r"^option.max_model_len=257 is more than the model's 256"
    ):
        info_for(tiny.save("gpt2", tmp_path), rolling_batch=backend, max_model_len=257)


@pytest.mark.parametrize("name", ["rw-7b", "rw-40b", "mpt-rope"])
def test_trusted_code_is_the_reference(tmp_path, name):
    info = info_for(remote.save(name, tmp_path), trust_remote_code=True)
    assert rungs(info) == ["native tuned passed"]
    assert ["checkpoint's own" in check["detail"] for check in references(info)] == [True]


@pytest.mark.parametrize("backend", ["native", "scheduler"])
@pytest.mark.parametrize("trusted", [False, True])
def test_code_that_is_untrusted_or_broken_gives_way_to_its_family(tmp_path, backend, trusted):
    folder = remote.save("rw-40b", tmp_path)
    (folder / "modelling_rw.py").write_text(f"open(r'{folder}/ran', 'w').close()\n1 / 0")
    info = info_for(folder, rolling_batch=backend, trust_remote_code=trusted)
    (note,) = (check for check in info["rungs"][0]["checks"] if check["result"] == "not run")
    assert {attempt["result"] for attempt in info["rungs"]} <= {"passed", "declined"}
    assert ("ZeroDivisionError" if trusted else "trust_remote_code") in note["detail"]
    assert (folder / "ran").exists() == trusted


def test_a_class_that_ignores_a_setting_is_no_fallback(tmp_path):
    with pytest.raises(
        StartupError, match=r"ignores .*attn_config.rope=True.*trust_remote_code=true"
    ):
        info_for(remote.save("mpt-rope", tmp_path), rolling_batch="scheduler")


def test_an_unknown_architecture_needs_trust(tmp_path):
    with pytest.raises(StartupError, match=r"no model_type 'quirky'.*trust_remote_code=true"):
        info_for(remote.save("fused", tmp_path))


def test_a_borrowed_model_type_is_not_taken_at_its_word(folder):
    own = {"architectures": ["WombatLM"], "auto_map": {"AutoModelForCausalLM": "wombat.WombatLM"}}
    tiny.edit_json(folder / "config.json", **own)
    with pytest.raises(StartupError, match="WombatLM, which transformers lacks"):
        info_for(folder)


def test_a_missing_tensor_is_never_left_random(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"would leave random: model.layers.1.mlp.up_proj"):
        info_for(folder)


@pytest.mark.parametrize(
    ("variant", "changes", "reason"),
    [
        ("llama-biased", {"attention_bias": False}, r"would drop .*k_proj\.bias"),
        ("qwen3", {"model_type": "llama", "architectures": None}, r"would drop .*k_norm\.weight"),
        ("llama", {"quantization_config": {"quant_method": "exl2"}}, "weights are in exl2"),
        ("gpt2", {"architectures": ["GPT2ForMultipleChoice"]}, "does not generate text"),
        ("llama", {"vocab_size": 400}, "other shapes for lm_head.weight"),
    ],
)
def test_what_transformers_would_load_with_a_mere_warning_is_refused(
    tmp_path, variant, changes, reason
):
    tiny.edit_json(tiny.save(variant, tmp_path) / "config.json", **changes)
    with pytest.raises(StartupError, match=f"transformers, paged .* declined: .*{reason}"):
        info_for(tmp_path)


def test_own_code_is_compared_beyond_its_first_layers(tmp_path):
    code = remote.save("rw-7b", tmp_path, n_layer=6) / "modelling_rw.py"
    last_layer_is_still = "self.post_init(); self.transformer.h[-1].speeds.zero_()"
    code.write_text(code.read_text().replace("self.post_init()", last_layer_is_still))
    assert info_for(tmp_path, trust_remote_code=True)["backend"] == "transformers"


def test_declining_is_no_failure_unless_native_was_asked_for(folder):
    tiny.edit_json(folder / "config.json", hidden_act="mish")
    expected = ["native tuned declined load", "paged tuned passed"]
    assert rungs(info_for(folder, fallback=False)) == expected
    assert rungs(info_for(folder, rolling_batch="lmi-dist")) == expected
    with pytest.raises(StartupError, match=r"(?s)mish.*option.fallback=false"):
        info_for(folder, rolling_batch="lmi-dist", fallback=False)


def test_a_wrong_linear_kernel_is_left_out_of_the_transformers_backend(folder, monkeypatch):
    tensor = CpuOps.tensor
    monkeypatch.setattr(CpuOps, "tensor", lambda *arguments: tensor(*arguments) * 1.01)
    info = info_for(folder, rolling_batch="scheduler")
    assert rungs(info) == ["paged tuned failed kernels", "merged torch passed"]


def test_a_model_that_sees_the_future_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(StartupError, match=r"uncached .* over the limit"):
        info_for(tiny.save(("bert", sizes | {"intermediate_size": 32}), tmp_path))


@pytest.mark.parametrize("backend", ["native", "scheduler"])
def test_too_little_memory_stops_start_up_with_no_fallback(folder, monkeypatch, backend):
    monkeypatch.setattr("rollserve.loading.memory.available_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"^The weights need"):
        info_for(folder, rolling_batch=backend)


def test_no_fallback_widens_a_model_past_the_memory(tmp_path, monkeypatch):
    """Without the kernels, fp32 would be next for both backends."""
    folder = tiny.save(
        ("llama", tiny.VARIANTS["llama"][1] | {"num_hidden_layers": 1}), tmp_path, torch.bfloat16
    )
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr("rollserve.loading.memory.available_memory", lambda: 3 * size // 2)
    tensor = CpuOps.tensor
    monkeypatch.setattr(CpuOps, "tensor", lambda *arguments: tensor(*arguments) * 1.01)
    info = info_for(folder)
    assert rungs(info) == [
        "native tuned failed kernels",
        "native torch declined kernels",
        "merged torch passed",
    ]
    assert info["memory"]["weights"] <= size


def test_a_device_that_computes_in_16_bits_is_proved_as_finely(folder, monkeypatch):
    like_a_gpu = Hardware(TorchOps(torch.device("cpu"), torch.bfloat16), None, 2, None)
    monkeypatch.setattr(Hardware, "detect", lambda settings: like_a_gpu)
    info = info_for(folder)
    assert rungs(info) == ["native torch passed"]
    assert references(info)[0]["tolerance"] == 1e-3


def test_the_measure_of_error():
    rows = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    assert relative_error(rows + 100, rows) < 1e-5
    assert relative_error(rows * np.float32([[1], [1.1], [1]]), rows) == pytest.approx(0.1)
    banned = np.where(np.arange(50) == 7, np.finfo(np.float32).min, rows)
    assert relative_error(np.where(banned < -9, banned, rows * 1.1), banned) == pytest.approx(0.1)
    for wrong in (rows, np.full_like(rows, np.nan), banned[:2]):
        assert relative_error(wrong, banned) == np.inf
