"""Adapted logits against PEFT's, with several adapters and the base model in one batch."""

from functools import partial

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve.errors import StartupError
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

# Between them: separate and fused projections, each way of ordering heads, and each residual form.
FAMILIES = [
    "llama",
    "phi3",
    "gemma2",
    "olmo2",
    "gpt2",
    "bigcode",
    "falcon-40b",
    "neox",
    "bloom",
    "opt-350m",
]


def assert_matches(runner, folders, oracles):
    """The same prompt for all, so that a prefix cache that ignored adapters would be caught."""
    loras = [folder and runner.load_adapter(folder) for folder in folders]
    digests = [lora.digest if lora else b"" for lora in loras]
    prompts = random_prompts([37], tiny.VOCAB_SIZE) * len(folders)
    trace = greedy(runner, prompts, 4, every=1, budget=24, caching=True, adapters=digests)
    assert trace.largest_batch > 1
    for prompt, logits, oracle in zip(prompts, trace.logits, oracles, strict=True):
        expected = oracle.logits(prompt + logits.argmax(1)[:-1].tolist())[len(prompt) - 1 :]
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=2e-4)
    return trace, [
        greedy(runner, prompts[:1], 4, adapters=[digest]).logits[0] for digest in digests
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_layer(family, tmp_path):
    base, a, b = tiny.save(family, tmp_path / "base"), tmp_path / "a", tmp_path / "b"
    adapt = partial(
        save_adapter, base, exclude_modules=".*project_(in|out)"
    )  # OPT's, outside its layers
    oracles = [adapt(a), tiny.Oracle(base), adapt(b, seed=1, r=3)]
    trace, alone = assert_matches(
        native_runner(base, make_ops()), [a, None, b, a], oracles + oracles[:1]
    )
    assert trace.first_starts == [0, 0, 0, 32]
    np.testing.assert_array_equal(trace.logits, alone)


@pytest.mark.parametrize("kernels", [None, "torch"])
def test_the_options_that_change_the_mathematics(tiny_llama, tmp_path, kernels):
    options = [
        {"target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        {"target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {r"layers\.0\.mlp\.up_proj": 1}},
    ]
    folders = [tmp_path / str(index) for index in range(3)]
    oracles = [save_adapter(tiny_llama, f, **o) for f, o in zip(folders, options, strict=True)]
    torch.save(
        load_file(file := folders[0] / "adapter_model.safetensors"), file.with_suffix(".bin")
    )
    file.unlink()
    assert_matches(native_runner(tiny_llama, make_ops(kernels)), folders, oracles)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("granitemoe", "q_proj o_proj"),
        ("mixtral", "q_proj o_proj"),
        ("gpt_oss", "q_proj o_proj"),
        ("gemma4", "q_proj v_proj up_proj per_layer_input_gate per_layer_projection"),
        ("gemma4-experts", "q_proj k_proj"),
        ("llama4", "k_proj up_proj down_proj"),
        ("deepseek_v3", "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj"),
        ("qwen3_5", "q_proj v_proj in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),
        ("nemotron_h", "in_proj q_proj"),
    ],
)
def test_the_dense_matrices_beside_experts_states_and_latents(family, targets, tmp_path):
    base, targets = tiny.save(family, tmp_path / "base"), targets.split()
    oracles = [save_adapter(base, tmp_path, target_modules=targets), tiny.Oracle(base)]
    trace, alone = assert_matches(native_runner(base, make_ops()), [tmp_path, None], oracles)
    np.testing.assert_array_equal(trace.logits, alone)


def save_trained(base, folder, trains_base=False, **options):
    """Saves an adapter whose saved modules have moved too, and returns PEFT's model of it."""
    torch.manual_seed(len(folder.name))
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny.Oracle(base).model, config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or (trains_base and "embed_tokens.base_layer" in name):
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    oracle = tiny.Oracle(base)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, folder)
    return oracle


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of tied and saved embeddings
@pytest.mark.parametrize("kernels", [None, "torch"])
@pytest.mark.parametrize("family", ["llama", "llama-biased", "gemma2", "phi"])
def test_the_embedding_the_head_and_saved_modules(family, kernels, tmp_path):
    """The second and third families tie their heads, and the last one's has a bias."""
    base, both = tiny.save(family, tmp_path / "base"), ["embed_tokens", "lm_head"]
    options = [
        {"target_modules": ["q_proj", *both]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "trains_base": True},
        {"target_modules": ["v_proj"], "modules_to_save": both},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "norm"]},
    ]
    folders = [tmp_path / ("a" * (index + 1)) for index in range(len(options))]
    oracles = [save_trained(base, f, **o) for f, o in zip(folders, options, strict=True)]
    runner = native_runner(base, make_ops(kernels))
    trace, alone = assert_matches(runner, [*folders, None], [*oracles, tiny.Oracle(base)])
    if kernels != "torch":
        np.testing.assert_array_equal(trace.logits, alone)


def edit_tensors(change):
    def edit(folder):
        file = folder / "adapter_model.safetensors"
        save_file(change({name: t.clone() for name, t in load_file(file).items()}), file)

    return edit


def edit_config(**values):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **values)


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"use_dora": True}, None, "not plain LoRA: its config has use_dora"),
        (
            {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]},
            None,
            "its own .*o_proj.weight",
        ),
        ({"trainable_token_indices": [3]}, None, "a tensor that is not LoRA's"),
        (
            {"modules_to_save": ["lm_head"]},
            edit_tensors(lambda ts: {k: t[:-1] if "lm_head" in k else t for k, t in ts.items()}),
            r"lm_head.weight is \[388, 72\].*adds tokens",
        ),
        ({}, edit_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        ({}, edit_config(r=5), "a rank of 5, and its weights 4"),
        ({}, edit_config(lora_alpha="many"), "Mend r, lora_alpha"),
        (
            {},
            edit_tensors(lambda ts: {k.replace("layers", "h"): t for k, t in ts.items()}),
            "matches no layer",
        ),
        ({}, edit_tensors(lambda ts: {}), "matches no layer"),
        ({}, edit_tensors(lambda ts: dict(list(ts.items())[1:])), "are not a pair"),
        ({}, edit_tensors(lambda ts: {k: t / 0 for k, t in ts.items()}), "NaN or infinity"),
        ({}, edit_tensors(lambda ts: {k: t[:4] for k, t in ts.items()}), "Check its base model"),
        ({}, lambda folder: (folder / "adapter_model.safetensors").write_text("x"), "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_would_be_served_wrongly_is_refused(
    tiny_llama, tmp_path, options, edit, message
):
    save_adapter(tiny_llama, tmp_path, **options)
    if edit:
        edit(tmp_path)
    with pytest.raises(StartupError, match=message):
        native_runner(tiny_llama, make_ops()).load_adapter(tmp_path)
