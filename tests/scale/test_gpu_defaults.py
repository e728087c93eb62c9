"""What is chosen for a GPU when nothing is set, on made-up cards."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from rollserve import worker_state
from rollserve.api import find_model
from rollserve.backends.native.families import spec_of
from rollserve.config.settings import Settings
from rollserve.engine.runner import PagedCache
from rollserve.loading import memory
from rollserve.loading.gpu_defaults import (
    fewest_gpus,
    vllm_tp_sizes,
    with_checkpoint_dtype,
    with_step_sizes,
)

GIB, CUDA = 2**30, torch.device("cuda")


@pytest.fixture
def card(monkeypatch):
    def install(total, free=None, ours=0):
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda _: ((free or total) * GIB, total * GIB)
        )
        properties = SimpleNamespace(total_memory=total * GIB)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: ours * GIB)

    return install


@pytest.mark.parametrize(
    ("gib", "given", "expected"),
    [
        (22, {}, (256, 2048)),
        (79, {}, (1024, 8192)),
        (79, {"max_rolling_batch_size": 32}, (32, 8192)),
    ],
)
def test_steps_are_sized_by_the_card_unless_they_are_set(card, gib, given, expected):
    card(gib)
    sized = with_step_sizes(Settings.parse(given), CUDA)
    assert (sized.max_rolling_batch_size, sized.max_rolling_batch_prefill_tokens) == expected


@pytest.mark.parametrize(
    ("layers", "gigabytes", "context", "card_gib", "expected"),
    [
        (32, 16, 8192, 22, 2),  # Llama-3.1-8B all but fills an A10G
        (32, 16, 8192, 44, 1),
        (32, 16, 131_072, 44, 1),
        (32, 16, 131_072, 22, 2),
        (80, 141, 131_072, 79, 4),  # Llama-3.1-70B on H100s
        (80, 141, 8192, 22, 16),
    ],
)
def test_the_fewest_gpus_that_hold_a_model_and_a_context(
    layers, gigabytes, context, card_gib, expected
):
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8).to_dict()
    sizes = fewest_gpus(spec_of(config), gigabytes * 10**9, context, 2, 0.9 * card_gib * GIB)
    assert sizes == [n for n in (1, 2, 4, 8, 16) if n <= expected]


@pytest.mark.parametrize(
    ("model_type", "given", "expected"),
    [
        ("llama", {}, [1, 2]),
        ("llama", {"pipeline_parallel_degree": 2}, [1]),
        ("llama", {"engine": "Python"}, [1, 2, 4, 12]),
        ("unheard_of", {}, [1, 2, 4, 12]),
    ],
)
def test_vllm_gets_the_fewest_gpus_that_suit_the_heads(card, tmp_path, model_type, given, expected):
    card(22)
    sizes = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes).to_dict() | {"model_type": model_type}
    with (weights := tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(16 * GIB)
    checkpoint = SimpleNamespace(config=config, files=[weights])
    assert vllm_tp_sizes(checkpoint, Settings.parse(given), CUDA) == expected


@pytest.mark.parametrize(
    ("given", "takes_all"),
    [
        ({}, False),
        ({"rolling_batch": "native", "max_model_len": 4096}, False),
        ({"tensor_parallel_degree": "max"}, True),
        ({"engine": "Python"}, True),
        ({"rolling_batch": "auto"}, True),
        ({"async_mode": "true"}, True),
        ({"reply_profile": "tgi"}, True),
    ],
)
def test_deployments_for_lmi_and_tgi_take_every_gpu(given, takes_all):
    assert Settings.parse(given).takes_all_gpus == takes_all


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"torch_dtype": "float16"}, "auto", "fp16"),
        ({"dtype": "float16"}, "bf16", "bf16"),
        ({"dtype": "float16", "model_type": "gemma3_text"}, "auto", "auto"),
        ({"dtype": "bfloat16"}, "auto", "auto"),
    ],
)
def test_an_fp16_checkpoint_is_not_narrowed_to_bf16(config, given, expected):
    assert with_checkpoint_dtype(Settings(dtype=given), config).dtype == expected


@pytest.mark.parametrize(
    ("share", "free", "expected_gib"),
    [(0.45, 70, 24), (0.45, 34, 24), (0.9, 70, 60), (1, 70, 64), (0.9, 34, 28)],
    ids=["first of two", "second of two", "alone", "all of it", "crowded"],
)
def test_the_cache_leaves_room_for_the_largest_step(card, share, free, expected_gib):
    card(80, free, ours=10)
    settings = Settings(gpu_memory_utilization=share, max_rolling_batch_size=1024)
    (group,), _ = memory.size_cache(settings, 4096, 16, {PagedCache(): 2**20}, CUDA, 0, 2 * GIB)
    assert group.num_blocks / 1024 == pytest.approx(expected_gib, abs=0.01)


@pytest.mark.parametrize("deployed", [{}, {"engine": "Python"}])
def test_the_engine_that_every_handler_is_given_marks_no_deployment(
    tiny_llama, monkeypatch, deployed
):
    monkeypatch.setattr(worker_state, "properties", deployed | {"model_dir": str(tiny_llama)})
    model = find_model({"engine": "Python", **worker_state.properties})
    assert model.settings.takes_all_gpus == bool(deployed)
