"""Writes a tiny Llama as a GGUF file, with the `gguf` package and without llama.cpp."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256}
# Where a block has its fp16 scales, in the types that the package cannot quantise to.
SCALES_AT = {
    "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,),
    "IQ4_NL": (0,), "IQ4_XS": (0,), "IQ2_XXS": (0,),
}  # fmt: skip


def encode(weight, type_name):
    """Returns a matrix's bytes, which are random if the package cannot quantise to this type."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in SCALES_AT:
        return gguf.quantize(weight, kind)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(abs(int(1e6 * weight[0, 0])))
    blocks = random.integers(256, size=(weight.size // length, size), dtype=np.uint8)
    for at in SCALES_AT[type_name]:
        scales = random.uniform(-3e-4, 3e-4, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(len(weight), -1)


def write_gguf(plain, path, types, metadata=(), **options):
    """`types` is that of every matrix, or a function of its name. Returns them dequantised."""
    config = json.loads((plain / "config.json").read_text())
    tokenizer = json.loads((plain / "tokenizer.json").read_text())["model"]
    writer = gguf.GGUFWriter(path, "llama", **options)
    values = {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(tokenizer["vocab"], key=tokenizer["vocab"].get),
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokenizer["vocab"]) - 2),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["merges"]],
        "tokenizer.ggml.bos_token_id": tiny.BOS,
        "tokenizer.ggml.eos_token_id": tiny.EOS,
        "tokenizer.ggml.add_bos_token": True,
    }
    for key, value in (values | dict(metadata)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        type_name = "F32" if tensor.ndim == 1 else types if isinstance(types, str) else types(name)
        kind, data = gguf.GGMLQuantizationType[type_name], encode(tensor.float().numpy(), type_name)
        weights[name] = torch.tensor(gguf.dequantize(data, kind))
        if "q_proj" in name or "k_proj" in name:  # each head's two halves are interleaved
            halves = data.reshape(-1, 2, config["head_dim"] // 2, data.shape[1])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def save_gguf(plain, path, types, metadata=(), **options):
    """Also leaves the dequantised model in the folder `plain`, and returns its oracle."""
    tiny.save("llama", plain, **SIZES)
    weights = write_gguf(plain, path, types, metadata, **options)
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    return tiny.Oracle(plain)
