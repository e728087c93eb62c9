"""Which of a training run's files `rollserve package` leaves out."""

import logging
import tarfile

import pytest

from rollserve.sagemaker.package import package
from tests.support.server import run

MODEL = ["config.json", "model.safetensors"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
STATE = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth"]
SHARDS = ["global_step9/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "pytorch_model_fsdp.bin"]


def under(folder, names):
    return [f"{folder}/{name}" for name in names]


def write(folder, names, texts=None):
    for name, text in (dict.fromkeys(names, "{}") | (texts or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def members(archive):
    with tarfile.open(archive) as tar:
        return set(tar.getnames())


@pytest.fixture
def packed(tmp_path):
    def pack(names, texts=None, environment=None):
        package(write(tmp_path / "run", names, texts), tmp_path / "a.tar.gz", environment or {})
        return members(tmp_path / "a.tar.gz") - set(texts or ())

    return pack


def test_checkpoints_and_state_are_left_out_with_the_size_saved(tmp_path):
    lookalikes = ["scaler.pt", "checkpoint-best/notes.txt", "scheduler_config.json"]
    left_out = [*STATE, *SHARDS, "optimizer_0/__0_0.distcp", *under("checkpoint-9", MODEL + STATE)]
    texts = dict.fromkeys(left_out, "x" * 2**20) | {
        "zero_to_fp32.py": "# checkpoint-9 global_step9"
    }
    folder = write(tmp_path / "run", MODEL + lookalikes, texts)
    result = run("package", folder, "-o", tmp_path / "a.tar.gz")
    assert members(tmp_path / "a.tar.gz") == {*MODEL, *lookalikes, "zero_to_fp32.py"}
    assert "saves 11.0 MiB: checkpoint-9/, global_step9/, optimizer.pt and 4 more" in result.stderr
    assert all((folder / name).exists() for name in left_out)


@pytest.mark.parametrize(
    ("texts", "environment"),
    [
        ({"serving.properties": "option.model_id=checkpoint-50"}, {}),
        ({"serving.properties": "option.lora_adapters=tuned=./checkpoint-50/"}, {}),
        ({}, {"OPTION_MODEL_ID": "/opt/ml/model/checkpoint-50"}),
        ({}, {"SM_VLLM_LORA_MODULES": '{"name": "a", "path": "/opt/ml/model/checkpoint-50"}'}),
        ({"model.py": "def handle(inputs): return load('checkpoint-50')"}, {}),
        ({"adapter_config.json": '{"base_model_name_or_path": "checkpoint-50"}'}, {}),
    ],
)
def test_a_checkpoint_that_is_named_is_kept_without_its_state(packed, texts, environment):
    steps = [name for n in (5, 50, 500) for name in under(f"checkpoint-{n}", MODEL + STATE)]
    assert packed(MODEL + steps, texts, environment) == {*MODEL, *under("checkpoint-50", MODEL)}


def test_a_lone_checkpoint_is_the_model(packed):
    assert packed(under("checkpoint-7", MODEL + STATE + SHARDS)) == set(MODEL)


@pytest.mark.parametrize(
    "names",
    [
        ["serving.properties", *under("checkpoint-1", MODEL), *under("checkpoint-2", MODEL)],
        ["serving.properties", *under("base", MODEL), *under("checkpoint-1", ADAPTER)],
        [*MODEL, *under("adapters/checkpoint-1", ADAPTER)],
        ["config.json", *SHARDS],
    ],
    ids=["no final model", "the only fine-tune", "an adapter by that name", "unconsolidated"],
)
def test_an_only_copy_is_kept(packed, names):
    assert packed(names, {"serving.properties": ""}) == set(names) - {"serving.properties"}


@pytest.mark.parametrize(
    ("names", "texts", "environment"),
    [
        (
            under("base", MODEL) + under("output/checkpoint-5", MODEL),
            {"model.py": "def handle(inputs): return listdir('output')"},
            {},
        ),
        (MODEL + under("checkpoint-5", ADAPTER), {}, {}),
        (MODEL + under("checkpoint-5", MODEL), {}, {"CKPT": "checkpoint-5"}),
        (MODEL + under("checkpoint-5", MODEL), {"own.json": '{"path": "checkpoint-5"}'}, {}),
        ([*MODEL, "mylib-1.0.tar.gz"], {"requirements.txt": "./mylib-1.0.tar.gz"}, {}),
    ],
)
def test_what_may_serve_is_kept(packed, names, texts, environment):
    assert packed(names, texts, environment) == set(names)


def test_a_final_model_in_its_own_folder_replaces_the_checkpoints(packed):
    names = under("final", MODEL) + under("runs/checkpoint-1", MODEL)
    texts = {"serving.properties": "option.model_id=final"}
    assert packed(names, texts) == set(under("final", MODEL))


def test_what_a_handler_looks_for_is_kept(packed, caplog):
    caplog.set_level(logging.INFO, "rollserve")
    names = [*MODEL, "scheduler.pt", *under("checkpoint-1", MODEL)]
    handler = "def handle(inputs): return glob('checkpoint-*'), load('scheduler.pt')"
    assert packed(names, {"model.py": handler}) == set(names)
    assert "Keeping checkpoint-1/, since the folder's code looks for" in caplog.text
