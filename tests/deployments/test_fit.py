"""`rollserve check --instance-type`, against sums done by hand and against real servers."""

import json
import logging
import shutil
import tarfile
from math import prod

import pytest
import torch
from msgspec.structs import replace

from rollserve.errors import StartupError, ToolError
from rollserve.fit import estimate_fit, require_fit
from rollserve.fit.instances import find_instance, known_instances
from tests.deployments import test_hub
from tests.support import tiny
from tests.support.aws import BUCKET
from tests.support.gguf_files import save_gguf
from tests.support.proving import info_for
from tests.support.server import model_folder, run

hub = test_hub.hub

KIB, MIB, GIB = 2**10, 2**20, 2**30
ITEMSIZES = {"BF16": 2, "F16": 2, "I32": 4, "F8_E4M3": 1}
LLAMA_8B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
BYTES_8B, BYTES_70B = 2 * 8_030_261_248, 2 * 70_553_706_496  # from their published counts
A10G = int(0.9 * 22888 * MIB) - 3 * GIB // 2


def write_weights(file, tensors):
    """Writes a safetensors file that is a header and then a hole, which takes no disk."""
    header, end = {}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + prod(shape) * ITEMSIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    data = json.dumps(header).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.write(len(data).to_bytes(8, "little") + data)
        stream.truncate(8 + len(data) + end)


def fake(folder, config, tensors):
    write_weights(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dense(name, outputs, inputs):
    return {f"{name}.weight": ("BF16", outputs, inputs)}


def awq(name, outputs, inputs):
    return {
        f"{name}.qweight": ("I32", inputs, outputs // 8),
        f"{name}.qzeros": ("I32", inputs // 128, outputs // 8),
        f"{name}.scales": ("F16", inputs // 128, outputs),
    }


def llama(folder, config, linear=dense):
    hidden, inner, vocab = (config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab"))
    tensors = dense("model.embed_tokens", vocab, hidden) | dense("lm_head", vocab, hidden)
    tensors["model.norm.weight"] = "BF16", hidden
    heights = {"q": hidden, "k": 1024, "v": 1024, "o": hidden}
    for block in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        for name, height in heights.items():
            tensors |= linear(f"{block}.self_attn.{name}_proj", height, hidden)
        for name in ("gate", "up"):
            tensors |= linear(f"{block}.mlp.{name}_proj", inner, hidden)
        tensors |= linear(f"{block}.mlp.down_proj", hidden, inner)
        for name in ("input", "post_attention"):
            tensors[f"{block}.{name}_layernorm.weight"] = "BF16", hidden
    return fake(folder, config, tensors)


@pytest.fixture
def llama_8b(tmp_path):
    return llama(tmp_path / "8b", LLAMA_8B)


@pytest.fixture
def llama_70b(tmp_path):
    return llama(tmp_path / "70b", LLAMA_70B)


def estimate(model, instance="ml.g5.2xlarge", **environment):
    return estimate_fit(str(model), instance, environment)


def test_llama_8b_fits_one_a10g_with_a_shorter_context(llama_8b):
    for copy in ("checkpoint-5/model", "original/model", "consolidated"):
        write_weights(llama_8b / f"{copy}.safetensors", {"copy": ("BF16", GIB)})
    (llama_8b / "pytorch_model.bin").write_bytes(b"x" * MIB)
    result = run("check", llama_8b, "--instance-type", "ml.g5.2xlarge", "--json")
    fit = json.loads(result.stdout)
    assert (result.returncode, fit["backend"], fit["weights"]) == (0, "vllm", BYTES_8B)
    assert fit["disk"] == (llama_8b / "model.safetensors").stat().st_size
    assert fit["kv_cache_per_token"] == 32 * 2 * 8 * 128 * 2
    assert fit["kv_cache"] == A10G - BYTES_8B
    assert fit["max_model_len"] == (A10G - BYTES_8B) // (128 * KIB) // 16 * 16 == 29968
    assert fit["sequences"] == {"1024": 29, "4096": 7, "29968": 1}
    assert "never been checked against a GPU" in fit["note"]


def test_llama_70b_does_not_and_is_told_where_it_would(llama_70b):
    result = run("check", llama_70b, "--instance-type", "ml.g5.12xlarge", env={"COLUMNS": "200"})
    assert result.returncode == 1
    assert "The weights need 32.9 GiB on each GPU, and 18.6 GiB is usable." in result.stdout
    assert "The model does not fit ml.g5.12xlarge." in result.stdout
    assert "that it fits: ml.g6e.12xlarge, ml.g5.48xlarge, ml.g6.48xlarge." in result.stdout
    fit = estimate(llama_70b, "ml.g5.48xlarge")
    assert (fit.tensor_parallel_degree, fit.weights) == (8, BYTES_70B // 8)
    assert fit.kv_cache_per_token == 80 * 2 * 1 * 128 * 2


def test_the_settings_apply_as_on_the_endpoint(llama_8b, tmp_path):
    def layout(**environment):
        fit = estimate(llama_8b, "ml.g5.12xlarge", **environment)
        return fit.tensor_parallel_degree, fit.replicas, fit.kv_cache_per_token // KIB

    assert layout() == (2, 2, 64)  # the fewest that hold a context of 128K
    assert layout(SM_VLLM_MAX_MODEL_LEN="4096", SM_VLLM_KV_CACHE_DTYPE="fp8") == (1, 4, 64)
    assert layout(OPTION_ROLLING_BATCH="vllm") == (4, 1, 32)
    fit = estimate(llama_8b, OPTION_QUANTIZE="int8", OPTION_MAX_ROLLING_BATCH_SIZE="8")
    assert (fit.backend, fit.sequences[1024]) == ("native", 8)
    assert fit.weights == pytest.approx(BYTES_8B / 2, rel=0.07)

    (home := tmp_path / "home").mkdir()
    llama_8b.rename(home / "weights")
    model_folder(home, "option.model_id=/opt/ml/model/weights\noption.max_model_len=64K")
    fit = estimate(home)
    assert fit.certainly_fails
    assert fit.remedies[0] == "Set option.max_model_len=29968, or less."
    assert "Set option.quantize=int8." in fit.remedies
    fit = estimate(home, "ml.g6e.xlarge", OPTION_TENSOR_PARALLEL_DEGREE="4")
    assert fit.problems == {"ranks": "The settings ask for 4 GPUs, and there is 1."}
    assert fit.remedies[0] == "Set option.tensor_parallel_degree=1."


def test_a_cpu_gives_the_cache_half_of_what_is_free(llama_8b):
    fit = estimate(llama_8b, "ml.m7i.2xlarge")
    assert fit.kv_cache == pytest.approx((0.95 * 32 * GIB - GIB - BYTES_8B) / 2)
    assert fit.kv_cache_per_token == 128 * KIB
    assert estimate(llama_8b, "ml.m6i.2xlarge").kv_cache_per_token == 256 * KIB  # it has no bf16
    fit = estimate(llama_8b, "ml.m7i.2xlarge", SERVING_MAX_WORKERS="2")
    assert (fit.fits, fit.remedies[0]) == (False, "Set maxWorkers=1.")


def test_awq_counts_as_it_is_stored(tmp_path):
    config = LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    outer, blocks = 2 * 128256 * 4096 + 65 * 4096, 32 * 218_103_808
    fit = estimate(llama(tmp_path, config, awq), "ml.g4dn.xlarge")
    assert (fit.fits, fit.weights) == (True, 2 * outer + blocks // 2 + blocks // 128 * 5 // 2)


def test_deepseek_caches_a_whole_latent_on_every_gpu(tmp_path):
    config = {
        "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168,
        "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 61,
        "num_attention_heads": 128, "n_routed_experts": 256, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "num_experts_per_tok": 8, "first_k_dense_replace": 3, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "num_nextn_predict_layers": 1, "max_position_embeddings": 163840,
        "quantization_config": {"quant_method": "fp8"},
    }  # fmt: skip
    experts = ("F8_E4M3", 256 * 3 * 2048, 7168)
    fake(tmp_path, config, {f"model.layers.{n}.mlp.experts": experts for n in range(3, 62)})
    fit = estimate(tmp_path, "ml.p5en.48xlarge")
    assert (fit.tensor_parallel_degree, fit.max_model_len, fit.warnings) == (8, 163840, [])
    assert fit.weights == 58 * prod(experts[1:]) // 8  # the 59th is for multi-token prediction
    assert fit.kv_cache_per_token == 61 * (512 + 64) * 2
    assert not estimate(tmp_path, "ml.p5.48xlarge").fits


def test_a_hybrid_has_a_state_and_caches_only_its_attention(tmp_path):
    config = LLAMA_8B | {
        "model_type": "qwen3_5_text", "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128,
    }  # fmt: skip
    fit = estimate(fake(tmp_path, config, {"all": ("BF16", 8 * GIB)}))
    assert fit.kv_cache_per_token == 8 * 2 * 4 * 256 * 2
    history = (3 + 16) * (2 * 2048 + 4096 + 2 * 32)
    assert fit.state_per_sequence == 24 * 4 * (32 * 128 * 128 + history)
    assert fit.sequences[1024] == (A10G - 16 * GIB) // (32 * MIB + fit.state_per_sequence)


def test_another_family_is_read_by_the_usual_keys_and_an_encoder_has_no_cache(tmp_path):
    config = LLAMA_8B | {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}
    fake(tmp_path, config, {"all": ("BF16", GIB)})
    (tmp_path / "own.py").write_text("raise SystemExit")
    fit = estimate(tmp_path, OPTION_TRUST_REMOTE_CODE="true")
    assert (fit.weights, fit.kv_cache_per_token) == (2 * GIB, 128 * KIB)
    tiny.edit_json(tmp_path / "config.json", model_type="bert", architectures=["BertModel"])
    fit = estimate(tmp_path)
    assert (fit.fits, fit.backend, fit.kv_cache) == (True, "transformers", None)


@pytest.mark.parametrize(
    ("variant", "sizes"),  # whole vectors, as in real models: the kernels pad any other head
    [
        ("falcon-7b", {"hidden_size": 48, "num_attention_heads": 3}),
        ("gemma3", {"head_dim": 16}),
        ("gemma4", {"head_dim": 16}),
        ("deepseek_v3", {"kv_lora_rank": 24}),
        ("qwen3_5", {"head_dim": 32, "linear_value_head_dim": 64}),
    ],
)
def test_it_agrees_with_the_engine_that_starts(variant, sizes, tmp_path):
    folder = tiny.save(variant, tmp_path, torch.bfloat16, max_position_embeddings=8192, **sizes)
    settings = {"dtype": "fp32", "kv_cache_memory_bytes": "1MiB", "max_rolling_batch_size": "2"}
    fit = estimate_fit(str(folder), "ml.m7i.xlarge", {}, settings)
    info = info_for(folder, **settings)
    assert (fit.backend, fit.weights) == (info["backend"], info["memory"]["weights"])
    assert fit.max_batch_size == info["max_batch_size"]
    assert fit.max_model_len == info["max_model_len"] < 8192


def test_an_archive_s3_and_the_hub_agree_with_a_folder(tiny_llama, tmp_path, aws, hub, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "team/base")
    (folder / "pytorch_model.bin").write_text("a second copy")
    expected = estimate(folder)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(folder, "inner")
    assert estimate(tmp_path / "model.tar.gz") == expected

    aws.upload(folder, "base")
    monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
    assert estimate(f"s3://{BUCKET}/base/") == expected
    with pytest.raises(StartupError, match="nothing is under that prefix"):
        estimate(f"s3://{BUCKET}/none/")

    save_gguf(tmp_path / "plain", file := tmp_path / "tiny.gguf", "Q8_0")
    aws.s3.upload_file(str(file), BUCKET, file.name)
    fit = estimate(f"s3://{BUCKET}/tiny.gguf", "ml.m5.large")
    assert (fit.weights, fit.max_model_len) == (file.stat().st_size, None)

    (adapter := tmp_path / "tuned").mkdir()
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "team/base"}')
    env = hub | {"OPTION_KV_CACHE_MEMORY_BYTES": "1GiB"}
    result = run("check", adapter, "--instance-type=ml.g5.2xlarge", "--json", env=env)
    fit = json.loads(result.stdout)
    assert (fit["weights"], fit["disk"], fit["kv_cache"]) == (expected.weights, expected.disk, GIB)
    assert not (tmp_path / "cache").exists()


def test_a_gguf_file_counts_by_its_size(tmp_path):
    save_gguf(tmp_path / "plain", file := tmp_path / "tiny-Q8_0.gguf", "Q8_0")
    fit, plain = (estimate(path, "ml.m5.large") for path in (file, tmp_path / "plain"))
    assert (fit.weights, fit.kv_cache_per_token) == (file.stat().st_size, plain.kv_cache_per_token)


def test_deploy_is_stopped_only_by_what_is_certain(llama_8b, llama_70b, tmp_path, caplog):
    def logged(model, instance="ml.g5.2xlarge", environment=None, **share):
        caplog.clear()
        require_fit(str(model), instance, environment or {}, **share)
        return caplog.text

    caplog.set_level(logging.INFO, "rollserve")
    assert "fits ml.g5.2xlarge with 29,968 tokens" in logged(llama_8b)
    assert "probably does not" in logged(llama_8b, environment={"OPTION_MAX_MODEL_LEN": "32K"})
    assert "--volume-size 156" in logged(llama_70b, "ml.r7i.8xlarge")
    assert "The nearest is ml.g5.2xlarge" in logged(llama_70b, "g5.2xlarg")
    assert "is an archive" in logged("s3://models/model.tar.gz")
    for instance, share, reason in [
        ("ml.g5.2xlarge", {}, "The weights need 131.4 GiB"),
        ("ml.g5.48xlarge", {"gpus": 4}, "Give the inference component more"),
        ("ml.r7i.8xlarge", {"memory_bytes": 100 * GIB}, "Give the inference component more"),
        ("ml.r7i.8xlarge", {"volume_gb": 100}, "too much for a volume of 100 GB"),
        ("ml.inf2.xlarge", {}, "Inferentia"),
    ]:
        with pytest.raises(ToolError, match=f"{reason}.*--no-check"):
            logged(llama_70b, instance, **share)

    with pytest.raises(ToolError, match=r"Set option\.quantize=int8"):
        logged(llama_8b, "ml.g4dn.xlarge")

    model_folder(llama_70b, handler="def handle(inputs): ...")
    assert "Yours may load the model in another way" in logged(llama_70b)
    (llama_70b / "config.json").unlink()
    assert "There is no config.json" in logged(llama_70b)
    (llama_8b / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in logged(llama_8b)
    (llama_8b / "model.safetensors").unlink()
    write_weights(llama_8b / "pytorch_model.bin", {"all": ("BF16", 16 * GIB)})
    assert "probably does not" in logged(llama_8b)


@pytest.mark.parametrize("share", [{"cpus": 64, "memory_bytes": 2**30}, {"memory_bytes": 2**40}])
def test_a_component_larger_than_its_instance_is_refused(tiny_llama, share):
    with pytest.raises(ToolError, match="The inference component asks for"):
        require_fit(str(tiny_llama), "ml.c6i.xlarge", {}, **share)


def test_only_the_native_backend_goes_beyond_the_models_own_context(tiny_llama):
    on_cpu, on_gpu = (
        estimate(tiny_llama, name, OPTION_MAX_MODEL_LEN="64K")
        for name in ("ml.m7i.large", "ml.g5.xlarge")
    )
    assert (on_cpu.fits, on_gpu.fits) == (True, False)
    assert on_gpu.problems["context"] in on_cpu.warnings


def test_the_instances_are_as_ec2_describes_them():
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    for name, ours in known_instances().items():
        ec2 = INSTANCE_TYPES[name.removeprefix("ml.")]
        (card,) = ec2.get("GpuInfo", {}).get("Gpus", [{"Count": 0, "MemoryInfo": {"SizeInMiB": 0}}])
        assert ours == replace(
            ours,
            vcpus=ec2["VCpuInfo"]["DefaultVCpus"],
            memory=ec2["MemoryInfo"]["SizeInMiB"] * MIB,
            gpus=card["Count"],
            gpu_memory=card["MemoryInfo"]["SizeInMiB"] * MIB,
        )
        disk = ec2.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0)
        assert (ours.local_disk_gb or 0) == pytest.approx(disk, rel=0.01), name
        assert ours.is_arm == ("arm64" in ec2["ProcessorInfo"]["SupportedArchitectures"])
    with pytest.raises(ToolError, match=r"no figures for ml\.p3\.2xlarge"):
        find_instance("ml.p3.2xlarge")
