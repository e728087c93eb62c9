"""rollserve and llama.cpp on the same GGUF files: speed, perplexity, and our peak memory."""

import argparse
import re
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import quality, servers
from benchmarks.publish import PAGE, publish, table
from benchmarks.scaling import bare_runtime
from benchmarks.servers import Model
from benchmarks.speed import shortened, take_turns
from rollserve.bench.workloads import WORKLOADS
from rollserve.config.settings import Settings
from rollserve.loading.model import resolve_model
from rollserve.loading.tokenizer import load_tokenizer
from rollserve.weights.checkpoint import Checkpoint

RACED = [shortened(WORKLOADS[name]) for name in ("single", "crowd", "prefill")]
NUM_RUNS = 16  # of text, for the perplexity
_SCRIPTS = (
    "  Fähre, cafe\u0301, naïve; Паром ушёл. 渡轮九点开。 "
    "フェリー 나룻배 العبّارة नौका เรือ 🚢👩‍👩‍👧\r\n"
    "\tI'LL we've 3.14159 1,000,000 2027-01-01 ½ ٣٤ x²  \n\n\n   a\u00a0b\u200bc ...!!! "
)


def require_original_ids(model: Model, checkpoint: Checkpoint) -> None:
    """Fails unless the file's tokenizer is the original's: on prose, code and other scripts."""
    ours = load_tokenizer(checkpoint, Settings()).pretrained
    original = quality.saved_tokenizer(model)
    sources = [*PAGE.parent.glob("*.md"), *Path(__file__).parent.glob("*.py")]
    chat = original.apply_chat_template([{"role": "user", "content": _SCRIPTS}], tokenize=False)
    for text in (_SCRIPTS, chat, *map(Path.read_text, sources)):
        if ours.encode(text, verbose=False) != original.encode(text, verbose=False):
            raise SystemExit(f"The tokenizer is not {model.name}'s on {text[:60]!r}.")


def perplexities(model: Model, file: Path) -> tuple[float, float]:
    """Returns ours and llama.cpp's."""
    checkpoint = resolve_model(Path.cwd(), Settings(model_id=str(file))).checkpoint
    require_original_ids(model, checkpoint)
    runs = quality.cut_into_runs(model, text := quality.prose(), NUM_RUNS)
    ours = quality.perplexity(quality.ours(checkpoint, runs)[0], runs)
    with TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        output = quality.llama_perplexity(file, folder, NUM_RUNS)
    return ours, float(re.findall(r"PPL = ([\d.]+)", output)[-1])


def row(model: Model, kind: str, repeats: int, runtime_bytes: int) -> list[str]:
    file = servers.gguf_file(model, kind)
    with (
        servers.rollserve(Model(model.name, file)) as ours,
        servers.llama_cpp(model, kind) as theirs,
    ):
        peak = (ours.peak_memory - runtime_bytes) / file.stat().st_size
        figures = take_turns({"rollserve": ours, "llama.cpp": theirs}, RACED * repeats, {})
    cells = [f"{model.name}, {kind.upper()}"]
    for workload in RACED:
        own, other = (
            statistics.median(figure.tokens_per_second for figure in each[workload.name])
            for each in figures.values()
        )
        cells.append(f"{own:.1f} / {other:.1f} = **{own / other:.2f}x**")
    return [*cells, "{:.2f} / {:.2f}".format(*perplexities(model, file)), f"{peak:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments, runtime_bytes = parser.parse_args(), bare_runtime()
    models = map(Model.fetch, (servers.HEADLINE, servers.MIXTURE))
    rows = [
        row(model, kind, arguments.repeats, runtime_bytes)
        for model in models
        for kind in ("q4_k_m", "q8_0")
    ]
    header = ["rollserve / llama.cpp", *(workload.name for workload in RACED), "Perplexity"]
    header.append(f"(Peak - {runtime_bytes >> 20} MiB) / file")
    publish("gguf", table(header, rows), arguments.write)


if __name__ == "__main__":
    main()
