"""Serves Llama 3.1 8B's shape in int4, on random weights. It needs 16 GB of temporary disk."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import servers
from benchmarks.ceiling import Gauge, describe_machine, share_of_ceiling
from benchmarks.publish import publish, table
from benchmarks.random_checkpoint import save_by_layer
from benchmarks.scaling import resident
from benchmarks.servers import Model
from benchmarks.speed import shortened
from rollserve.bench.workloads import WORKLOADS

HIDDEN, INNER, KV, VOCAB, LAYERS = 4096, 14336, 1024, 128_256, 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
OUTER = {"model.embed_tokens": (VOCAB, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCAB, HIDDEN)}


def save_checkpoint(folder: Path) -> None:
    """Writes the same random values into every layer, and SmolLM2's tokenizer beside them."""

    def random(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {
            f"{name}.weight": (torch.randn(shape) / 200 + (len(shape) == 1)).bfloat16()
            for name, shape in shapes.items()
        }

    torch.manual_seed(0)
    save_by_layer(folder, CONFIG, random(OUTER), [random(LAYER)] * LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    write = parser.parse_args().write
    workloads = [shortened(WORKLOADS[name]) for name in ("single", "crowd", "prefill")]
    with TemporaryDirectory() as folder:
        model = Model("An 8B shape", Path(folder))
        save_checkpoint(model.folder)
        with servers.rollserve(model, quantize="int4") as server:
            gauge = Gauge()
            figures = list(map(gauge.with_ceiling(server, model, 4), workloads))
            size = resident(server)
    cells = (f"{figure.tokens_per_second:.1f} ({share_of_ceiling([figure])})" for figure in figures)
    row = ["rollserve int4", *cells, f"{server.seconds_to_ready:.0f}", f"{size / 2**30:.1f}"]
    header = ["Tokens a second (share of the ceiling)", *(workload.name for workload in workloads)]
    results = table([*header, "Seconds to ready", "Resident GiB"], [row])
    publish("large", f"On {describe_machine(gauge.readings)}\n\n{results}", write)


if __name__ == "__main__":
    main()
