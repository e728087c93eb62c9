"""Serves gpt-oss-20b's published layout, on random weights. It needs 14 GB of temporary disk."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks import servers
from benchmarks.publish import publish, table
from benchmarks.random_checkpoint import save_by_layer
from benchmarks.servers import Model
from benchmarks.speed import shortened
from rollserve.bench.workloads import WORKLOADS

HIDDEN, EXPERTS, HEADS, KV_HEADS, HEAD_DIM, VOCAB, LAYERS = 2880, 32, 64, 8, 64, 201_088, 24
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "num_hidden_layers": LAYERS,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "vocab_size": VOCAB,
    "quantization_config": {"quant_method": "mxfp4"},
}
LINEARS = {
    "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
    "mlp.router": (EXPERTS, HIDDEN),
}


def random(*shape: int, spread: float = 0.005) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=spread)


def layer() -> dict[str, Tensor]:
    tensors = {"self_attn.sinks": random(HEADS)}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"{norm}.weight"] = 1 + random(HIDDEN)
    for name, shape in LINEARS.items():
        tensors |= {f"{name}.weight": random(*shape), f"{name}.bias": random(shape[0])}
    for name, height in (("gate_up_proj", 2 * HIDDEN), ("down_proj", HIDDEN)):
        groups, name = (EXPERTS, height, HIDDEN // 32), f"mlp.experts.{name}"
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(117, 120, groups, dtype=torch.uint8)
        tensors[f"{name}_bias"] = random(EXPERTS, height)
    return tensors


def save_checkpoint(folder: Path) -> None:
    """Layers differ only in their routers. The tokenizer is SmolLM2's.

    The embedding outweighs what the layers add to it, so that tokens choose different experts.
    """
    torch.manual_seed(0)
    outer = {
        "model.embed_tokens.weight": random(VOCAB, HIDDEN, spread=1),
        "model.norm.weight": 1 + random(HIDDEN),
        "lm_head.weight": random(VOCAB, HIDDEN),
    }
    shared = layer()
    routers = (random(EXPERTS, HIDDEN, spread=0.02) for _ in range(LAYERS))
    save_by_layer(folder, CONFIG, outer, (shared | {"mlp.router.weight": own} for own in routers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    write = parser.parse_args().write
    workloads = [shortened(WORKLOADS[name]) for name in ("single", "crowd", "prefill")]
    with TemporaryDirectory() as folder:
        save_checkpoint(Path(folder))
        stored = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        with servers.rollserve(Model("gpt-oss-20b", Path(folder))) as server:
            if warnings := server.info()["warnings"]:
                raise SystemExit("\n".join(warnings))
            speeds = [f"{server(workload).tokens_per_second:.1f}" for workload in workloads]
            sizes = [f"{size / 2**30:.1f}" for size in (stored, server.peak_memory)]
    header = ["Tokens a second", *(workload.name for workload in workloads)]
    row = ["gpt-oss-20b's shape", *speeds, f"{server.seconds_to_ready:.0f}", *sizes]
    header += ["Seconds to ready", "Files, GiB", "Peak resident, GiB"]
    publish("gpt-oss", table(header, [row]), write)


if __name__ == "__main__":
    main()
