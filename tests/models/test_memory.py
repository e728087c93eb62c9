"""Loading and proving a model takes little more memory than its weights."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.server import Server
from tests.support.variants import LLAMA

SIZES = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}


pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's peak")


def peak_of_serving(folder):
    with Server(folder) as server:
        server.generate("Hello")
        status = Path(f"/proc/{server.worker_pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), server.info["memory"]["weights"]


@pytest.fixture(scope="module")
def runtime(tiny_llama):
    return peak_of_serving(tiny_llama)[0]


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_the_peak_is_under_1_3_times_the_weights_plus_the_runtime(tmp_path, runtime, form):
    config = transformers.LlamaConfig(**LLAMA | SIZES)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tiny.byte_level_tokenizer().save_pretrained(tmp_path)
    if form == "shards":
        model.save_pretrained(tmp_path, max_shard_size="200MB")
    else:
        config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    peak, weights = peak_of_serving(tmp_path)
    assert weights == 2 * model.num_parameters()
    assert peak - runtime < 1.3 * weights, (peak - runtime) / weights


def test_a_gguf_files_peak_is_under_1_3_times_its_size_plus_the_runtime(tmp_path, runtime):
    plain = tiny.save(
        "llama", tmp_path / "plain", torch.bfloat16, **SIZES | {"intermediate_size": 4096}
    )
    write_gguf(plain, file := tmp_path / "model.gguf", "Q8_0")
    peak, _ = peak_of_serving(file)
    assert peak - runtime < 1.3 * file.stat().st_size, (peak - runtime) / file.stat().st_size
