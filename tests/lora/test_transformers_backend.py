"""Adapters on transformers' classes, against PEFT, in a batch with each other and the base."""

import json

import pytest

from rollserve.backends.peft import read_adapter
from rollserve.dispatch.start import load_adapter
from rollserve.engine.types import Request
from rollserve.errors import StartupError
from tests.lora.test_logits import edit_tensors, save_trained
from tests.scheduler_based.test_paged import NOT_NATIVE
from tests.scheduler_based.test_runner import MODELS, assert_matches
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.proving import engine_for
from tests.support.stepping import random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of tied embeddings
PROMPTS = random_prompts([37], tiny.VOCAB_SIZE)


def assert_each_matches(base, batching, folders, oracles):
    """The same prompt for all, twice, so that a prefix cache that ignored adapters is caught."""
    with engine_for(base, rolling_batch="scheduler") as (started, info):
        assert info["rungs"][-1]["batching"] == batching
        adapters = [*(load_adapter(started, str(folder)) for folder in folders), None] * 2
        requests = [Request(PROMPTS[0], 5, logprobs=True, adapter=each) for each in adapters]
        replies = [list(reply) for reply in list(map(started.engine.submit, requests))]
    for oracle, reply in zip([*oracles, tiny.Oracle(base)] * 2, replies, strict=True):
        assert_matches(oracle, PROMPTS, [reply])


@pytest.mark.parametrize(
    ("variant", "targets", "batching"),
    [
        (NOT_NATIVE, ["q_proj", "o_proj"], "paged"),
        ("gpt2", "all-linear", "paged"),
        ("falcon-rw", "all-linear", "merged"),
        (MODELS["t5"][0], ["q", "v"], "merged"),
        (MODELS["bart"][0], ["q_proj", "fc1"], "one by one"),
        (MODELS["no cache"][0], ["c_attn"], "uncached"),
    ],
    ids=["experts", "transposed", "subclassed", "encoder-decoder", "one by one", "uncached"],
)
def test_every_way_of_batching(tmp_path, variant, targets, batching):
    base, folders = tiny.save(variant, tmp_path / "base"), [tmp_path / "a", tmp_path / "b"]
    oracles = [
        save_adapter(base, f, seed, target_modules=targets) for seed, f in enumerate(folders)
    ]
    assert_each_matches(base, batching, folders, oracles)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi"])
def test_the_embedding_the_head_and_saved_modules(tmp_path, family):
    """The second family ties its head and scales its embedding, and the last has a biased head."""
    base, both = tiny.save(family, tmp_path / "base"), ["embed_tokens", "lm_head"]
    options = [
        {"target_modules": ["q_proj", *both]},
        {"target_modules": ["embed_tokens"], "trains_base": True},
        {"target_modules": ["v_proj"], "modules_to_save": [*both, "k_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "norm"]},
    ]
    folders = [tmp_path / ("a" * (index + 1)) for index in range(len(options))]
    oracles = [save_trained(base, f, **o) for f, o in zip(folders, options, strict=True)]
    assert_each_matches(base, "paged", folders, oracles)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ts: {k.replace("layers", "h"): t for k, t in ts.items()}, "matches no layer"),
        (lambda ts: {k.replace("q_proj", "w"): t for k, t in ts.items()}, r"It changes .*attn\.w"),
        (lambda ts: {k: t[:4] for k, t in ts.items()}, "Check its base model"),
        (lambda ts: ts | {"model.other.weight": ts[min(ts)] + 1}, "its own model.other.weight"),
        (lambda ts: ts | {"lm_head.weight": ts[min(ts)] + 1}, "lm_head.weight is .*adds tokens"),
        (lambda ts: ts | {"lm_head.bias": ts[min(ts)][0] + 1}, "trained biases"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_llama, tmp_path, change, message):
    save_adapter(tiny_llama, tmp_path)
    edit_tensors(change)(tmp_path)
    with (
        engine_for(tiny_llama, rolling_batch="scheduler") as (started, _),
        pytest.raises(StartupError, match=message),
    ):
        load_adapter(started, str(tmp_path))


def test_lora_on_a_layer_that_is_no_plain_product_is_refused(tmp_path):
    """OPT's table of positions is an Embedding that takes a mask, and adds an offset."""
    folder, adapter = tiny.save("opt", tmp_path / "model"), tmp_path / "adapter"
    save_adapter(folder, adapter, target_modules=["embed_positions"])
    with (
        engine_for(folder, rolling_batch="scheduler") as (started, _),
        pytest.raises(StartupError, match="embed_positions, which is a OPTLearned"),
    ):
        load_adapter(started, str(adapter))


def test_lora_on_stacked_experts_is_refused_by_name(tiny_llama, tmp_path):
    save_adapter(tiny_llama, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_parameters": ["gate_up"]}))
    with pytest.raises(StartupError, match=r"LoRA on gate_up, .* stacked experts"):
        read_adapter(tmp_path)
