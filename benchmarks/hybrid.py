"""Races llama.cpp on Qwen3.5-0.8B's shape, with random weights and SmolLM2's tokenizer."""

import argparse
import shutil
from operator import truediv

import torch
import transformers

from benchmarks import servers
from benchmarks.publish import publish, table
from benchmarks.servers import Model
from benchmarks.speed import CONTESTANTS, median_speeds, shortened, take_turns
from rollserve.bench.workloads import WORKLOADS

ROUNDS = 3
CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "full_attention_interval": 4,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}


def saved_model() -> Model:
    model = Model("Qwen3.5-0.8B-shape", servers.PEERS / "Qwen3.5-0.8B-shape")
    if not (model.folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("qwen3_5_text", **CONFIG)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        network.save_pretrained(model.folder)
        for file in Model.fetch(servers.SMOLLM).folder.glob("tokenizer*"):
            shutil.copy(file, model.folder)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    write, model, rows = parser.parse_args().write, saved_model(), []
    workloads = [shortened(WORKLOADS[name]) for name in ("single", "crowd", "prefill")]
    for ours, options in (("rollserve", {}), ("rollserve int8", {"quantize": "int8"})):
        bits = CONTESTANTS[ours].bits
        peer = next(n for n, c in CONTESTANTS.items() if n.startswith("llama") and c.bits == bits)
        # The default cache, since the race's small one has room for only one sequence's state.
        with (
            servers.rollserve(model, **options) as server,
            CONTESTANTS[peer].start(model) as theirs,
        ):
            figures = take_turns({ours: server, peer: theirs}, workloads * ROUNDS, {})
        speeds = median_speeds(figures, workloads)
        rows += [[name, *(f"{speed:.1f}" for speed in own)] for name, own in speeds.items()]
        ratios = map(truediv, speeds[ours], speeds[peer])
        rows.append([f"**{ours} / {peer}**", *map("**{:.2f}x**".format, ratios)])
    header = ["Tokens a second", *(workload.name for workload in workloads)]
    publish("hybrid", table(header, rows), write)


if __name__ == "__main__":
    main()
