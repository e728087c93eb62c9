"""What low-bit weights lose, beside llama.cpp's, by the method of its `llama-perplexity`.

The text is the prose of this project's manual, which no model that we measure was trained on. It is
cut into runs of 512 tokens, and the second half of each is scored.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import servers
from benchmarks.publish import PAGE, publish, table
from benchmarks.servers import Model
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.model import Model as NativeModel
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.weights import Weights
from rollserve.engine.runner import CacheGroup, Chunk
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.quantize import Bits
from rollserve.loading.gguf.file import GgufFile
from rollserve.resources import granted_cores
from rollserve.weights.checkpoint import Checkpoint

RUN, SCORED = 512, 255


def prose() -> str:
    pages = "\n".join(path.read_text() for path in sorted(PAGE.parent.glob("*.md")) if path != PAGE)
    plain = re.sub(r"(?s)```.*?```|(?m:^[|#][^\n]*)|[`*\[]|\]\(.*?\)", "", pages)
    paragraphs = (" ".join(part.split()) for part in plain.split("\n\n"))
    # llama.cpp and Granite's own tokenizer split blank lines before a digit differently.
    return "\n\n".join(text for text in paragraphs if text and not text[0].isdigit())


def saved_tokenizer(model: Model) -> Any:
    """Loads tokenizer.json as it is. transformers 5's GPT-2 class drops its rule for digits."""
    return PreTrainedTokenizerFast.from_pretrained(model.folder)


def cut_into_runs(model: Model, text: str, most: int) -> Tensor:
    tokenizer = saved_tokenizer(model)
    tokens: Tensor = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens[: len(tokens) // RUN * RUN].view(-1, RUN)[:most]


def perplexity(logprobs: Tensor, runs: Tensor) -> float:
    return float(logprobs.gather(1, runs[:, -SCORED:].reshape(-1, 1)).mean().neg().exp())


def ours(checkpoint: Checkpoint, runs: Tensor, bits: Bits | None = None) -> tuple[Tensor, float]:
    """Returns the log-probabilities in mixed precision, and the bits that a weight takes."""
    spec, ops = spec_of(checkpoint.config), CpuOps(instruction_sets()[0], granted_cores())
    ops.mixed_precision, weights = True, Weights(checkpoint, spec, bits=bits)
    runner = NativeRunner(NativeModel(spec, weights, ops, RUN))
    num_blocks = RUN // runner.block_size
    runner.allocate([CacheGroup(num_blocks, kind) for kind in runner.bytes_per_block])
    tables = [range(num_blocks)] * len(runner.cache_groups)
    chunks = (
        Chunk("text", run[:-1].tolist(), 0, RUN, tables, True, num_drafted=SCORED - 1)
        for run in runs
    )
    logprobs = [torch.from_numpy(runner.run([chunk])).log_softmax(-1) for chunk in chunks]
    return torch.cat(logprobs), 8 * weights.num_bytes(ops) / checkpoint.num_parameters


def llama_perplexity(file: Path, folder: str, num_runs: int, options: str = "") -> str:
    """Returns the program's output for the file named `text` in the folder."""
    command: list[str | Path] = [file.parent / "build/bin/llama-perplexity", "-m", file]
    command += f"-f text -c {RUN} -t {granted_cores()} --chunks {num_runs} {options}".split()
    return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)


def theirs(
    model: Model, text: str, num_runs: int
) -> Iterator[tuple[str, float, float, float, float]]:
    """Each type's name, its bits, its perplexity, fp32's in llama.cpp, and the divergence."""
    base = "--kl-divergence-base base"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        llama_perplexity(servers.gguf_file(model, "f32"), folder, num_runs, base)
        for kind in ("q8_0", "q4_k_m"):
            file = servers.gguf_file(model, kind)
            output = llama_perplexity(file, folder, num_runs, f"{base} --kl-divergence")
            found = dict(re.findall(r"Mean +(PPL\(Q\)|PPL\(base\)|KLD) *: +([\d.]+)", output))
            tensors = GgufFile(file).tensors.values()
            size = sum(prod((*tensor.shape[:-1], *tensor.blocks)) for tensor in tensors)
            bits = 8 * size / sum(prod(tensor.shape) for tensor in tensors)
            yield kind, bits, float(found["PPL(Q)"]), float(found["PPL(base)"]), float(found["KLD"])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=servers.SMOLLM)
    parser.add_argument("--runs", type=int, default=16, help="how many runs of text to score")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    model, text = Model.fetch(arguments.model), prose()
    runs = cut_into_runs(model, text, arguments.runs)
    oracle = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    exact = torch.cat(
        [oracle(run[None, :-1], logits_to_keep=SCORED).logits[0].log_softmax(-1) for run in runs]
    )
    del oracle

    def row(name: str, bits: float, own: float, base: float, divergence: float) -> list[str]:
        return [name, f"{bits:.2f}", f"{own:.2f}", f"{own / base - 1:+.2%}", f"{divergence:.4f}"]

    def our_row(name: str, bits: Bits | None) -> list[str]:
        logprobs, size = ours(Checkpoint(model.folder), runs, bits)
        divergence = float((exact.exp() * (exact - logprobs)).sum(1).mean())
        return row(name, size, perplexity(logprobs, runs), perplexity(exact, runs), divergence)

    rows = [["transformers fp32", "32", f"{perplexity(exact, runs):.2f}", "", ""]]
    if servers.HAS_BF16:
        rows.append(our_row("rollserve bf16", None))
    widths: tuple[Bits, ...] = (8, 4)
    for bits, (kind, *figures) in zip(widths, theirs(model, text, len(runs)), strict=True):
        rows.append(our_row(f"rollserve int{bits}", bits))
        rows.append(row(f"llama.cpp {kind}", *figures))
    header = ["Bits a weight", "Perplexity", "Against fp32", "KL divergence"]
    title = f"{model.name}, {len(exact):,} tokens"
    publish(f"quality of {model.name}", table([title, *header], rows), arguments.write)


if __name__ == "__main__":
    main()
