"""Gives a GGUF file's tensors back the names, the order and the values that transformers has."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollserve.errors import UnsupportedModelError
from rollserve.loading.gguf.file import GgufFile, unreadable_type
from rollserve.loading.gguf.keys import REMEDY, Config
from rollserve.loading.gguf.names import parameter_name
from rollserve.weights.formats.ggml_types import DENSE_TYPES, QUANTIZED_TYPES
from rollserve.weights.formats.gguf import GgufTensor, IndexEntry

_INTERLEAVED_ROPE = ("llama", "granite", "granitemoe")  # whose q and k rows are stored in pairs
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class _Parameter:
    """The rows of some stored tensors. A bias counts as a matrix of one column."""

    sources: tuple[GgufTensor, ...]
    rows: Tensor | None = None  # the stored row of each output, unless they are all, in order
    inputs: Tensor | None = None  # the input of each stored column, likewise

    def take(self, rows: Tensor) -> "_Parameter":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])


def rename_tensors(
    file: GgufFile, config: Config
) -> tuple[dict[str, Tensor], dict[str, IndexEntry]]:
    """Returns the small tensors' values, and where the matrices are."""
    small: dict[str, Tensor] = {}
    index: dict[str, IndexEntry] = {}
    for stored_name, parameter in _parameters(file, config):
        if (name := parameter_name(stored_name, config["model_type"])) is None:
            raise UnsupportedModelError(f"its tensor {stored_name} is of unknown purpose. {REMEDY}")
        is_matrix = stored_name.endswith(".weight") and len(parameter.sources[0].shape) > 1
        if not is_matrix or "conv1d" in name:
            small[name] = _values(file, name, parameter).contiguous()
            continue
        is_transposed = file.architecture == "gpt-oss" and "experts" in name
        index[name] = IndexEntry(parameter.sources, is_transposed)
        for ending, order in ((".rows", parameter.rows), (".inputs", parameter.inputs)):
            if order is not None:
                small[name + ending] = order.clone()
    return small, index


def _parameters(file: GgufFile, config: Config) -> Iterator[tuple[str, _Parameter]]:
    """Yields each of transformers' parameters, after GGUF's name for a tensor that is just that."""
    for name, tensor in file.tensors.items():
        if tensor.type not in DENSE_TYPES | QUANTIZED_TYPES:
            raise unreadable_type(name, tensor.type)
        block = re.match(r"(blk\.(\d+)\.)(\w+)(.*)", name)
        if not block:
            if not name.startswith("rope_"):  # which the config has
                yield name, _Parameter((tensor,))
        elif int(block[2]) < config["num_hidden_layers"]:
            for module, own in _regrouped(file, config, block[1], block[3], block[4]):
                yield block[1] + module + block[4], _reordered(file, config, module, own)


def _regrouped(
    file: GgufFile, config: Config, block: str, module: str, ending: str
) -> Iterator[tuple[str, _Parameter]]:
    """Splits a module that GGUF fuses, or joins two that transformers does."""
    tensor = file.tensors[block + module + ending]
    if module == "ffn_gate_exps":
        yield "ffn_gate_up_exps", _joined(file, tensor, file.tensors[f"{block}ffn_up_exps{ending}"])
    elif heights := _fused_heights(file.architecture, config, module):
        rows = torch.arange(sum(heights.values())).split(list(heights.values()))
        yield from zip(heights, (_Parameter((tensor,), own) for own in rows), strict=True)
    elif module != "ffn_up_exps":
        yield module, _Parameter((tensor,))


def _joined(file: GgufFile, gate: GgufTensor, up: GgufTensor) -> _Parameter:
    if gate.type != up.type:
        raise UnsupportedModelError(
            f"its experts' gate is {gate.type} and their up projection {up.type}, and they must be "
            "alike. Choose another quantisation, such as Q4_K_M"
        )
    if file.architecture != "gpt-oss":
        return _Parameter((gate, up))
    return _Parameter((gate, up), _transposed(1, 2, gate.shape[1], 1))  # so that they alternate


def _fused_heights(architecture: str, config: Config, module: str) -> dict[str, int]:
    """Returns the modules that a stored one is made of, with their outputs, if it is of several."""
    if architecture.startswith("qwen35"):
        heads, keys = config["linear_num_value_heads"], _key_rows(config)
        values = heads * config["linear_value_head_dim"]
        return {
            "attn_qkv_gate": {"attn_qkv": keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }.get(module, {})
    if module != "attn_qkv" or architecture == "phi3":
        return {}
    queries, keys = (
        config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value")
    )
    return {"attn_q": queries, "attn_k": keys, "attn_v": keys}


def _reordered(file: GgufFile, config: Config, module: str, parameter: _Parameter) -> _Parameter:
    if file.architecture in _INTERLEAVED_ROPE and module in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return parameter.take(_transposed(heads, config["head_dim"] // 2, 2, 1))
    if not file.architecture.startswith("qwen35"):
        return parameter
    # transformers keeps the value heads of each key head together, and GGUF deals them out in turn.
    key_heads, keys = config["linear_num_key_heads"], _key_rows(config)
    each, dim = config["linear_num_value_heads"] // key_heads, config["linear_value_head_dim"]
    values = _transposed(1, each, key_heads, dim)
    if module == "ssm_out" and each > 1:
        return replace(parameter, inputs=values.argsort())
    if module in ("attn_qkv", "ssm_conv1d"):
        return parameter.take(torch.cat([torch.arange(keys), keys + values]))
    if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return parameter.take(_transposed(1, each, key_heads, 1))
    return parameter.take(values) if module == "attn_gate" else parameter


def _key_rows(config: Config) -> int:
    """Returns the outputs of a delta net's queries and keys together."""
    return int(2 * config["linear_num_key_heads"] * config["linear_key_head_dim"])


def _transposed(*shape: int) -> Tensor:
    """Numbers the elements of this shape, and lists them with its middle dimensions exchanged."""
    return torch.arange(torch.Size(shape).numel()).view(shape).transpose(1, 2).flatten()


def _values(file: GgufFile, name: str, parameter: _Parameter) -> Tensor:
    axis = 0 if "conv1d" in name else -1  # of the outputs
    values = torch.cat(list(map(file.values_of, parameter.sources)), axis)
    if parameter.rows is not None:
        values = values.index_select(axis, parameter.rows)
    if name.endswith("A_log"):
        return values.neg().log()
    if "conv1d" in name or name.endswith("shared_expert_gate.weight"):
        return values.unsqueeze(-2)
    is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return values - 1 if is_norm and file.architecture in _NORMS_PLUS_ONE else values
