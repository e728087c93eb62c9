"""GGUF files as llama.cpp's converter writes them, against the models that they came from."""

import io
import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Tokenizer

from rollserve.config.settings import Settings
from rollserve.loading.gguf.file import GgufFile
from rollserve.loading.gguf.tokenizer import write_tokenizer
from rollserve.loading.model import resolve_model
from rollserve.loading.tokenizer import load_tokenizer
from tests.support import tiny
from tests.support.proving import info_for
from tests.support.stepping import assert_matches_oracle, make_ops, native_runner, random_prompts
from tests.support.variants import GRANITE, LLAMA

LLAMA_CPP = Path(__file__).parents[2] / ".venv-formats/llama.cpp"
PROMPTS = random_prompts([3, 40], tiny.VOCAB_SIZE)
BYTE_LEVEL = ("gpt_oss", "phi", "qwen3", "qwen3_5", "qwen3_5_moe", "granitemoe", "granite4")
# A variant, any options for the converter, and the settings in which it must differ from the
# tests' usual one, because GGUF has no key for them.
CASES = {
    "llama": {},
    "llama --fuse-qkv --split-max-tensors 8": {},
    "llama-biased": {"hidden_act": "silu"},
    "rope-linear": {},
    "rope-llama3": {},
    "rope-yarn": {},
    "mixtral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.88}},
    "qwen3_moe": {"shared_expert_intermediate_size": 0},  # as Qwen3-Coder has
    "qwen3_5 --no-mtp": {},
    "qwen3_5_moe --no-mtp": {"attention_bias": False},
    "qwen3_5_moe --no-mtp --fuse-gate-up-exps": {"attention_bias": False},
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 20},
    "gemma3": {"query_pre_attn_scalar": 20, "sliding_window_pattern": 6, "num_hidden_layers": 7},
    "gemma4": {},
    "gemma4-experts": {},
    "phi": {"intermediate_size": 288, "num_key_value_heads": 6},
    "phi3": {},
    "phi3-long": {},
    "granite": {},
    "granitemoe": {},
    "granite4": {},
    "gpt_oss": {},
}
GRANITE_4 = (
    LLAMA
    | GRANITE
    | {
        "layer_types": ["attention"] * LLAMA["num_hidden_layers"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "mamba_expand": 8,
        "mamba_n_heads": 9,
    }
)


def train_sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns each case's original folder, and the folder that has its GGUF file alone."""
    folders, runs, pieces = {}, [], train_sentencepiece()
    for case, values in CASES.items():
        (variant, *options), root = case.split(), tmp_path_factory.mktemp("gguf")
        if variant in BYTE_LEVEL:  # with room for the tokens that a family's tokenizer class adds
            values = values | {"vocab_size": tiny.VOCAB_SIZE + 8}
        model = ("granitemoehybrid", GRANITE_4) if variant == "granite4" else variant
        plain, folder = tiny.save(model, root / "plain", **values), root / "gguf"
        if variant == "granite4":  # by the name that its published configs have
            tiny.edit_json(plain / "config.json", layer_types=GRANITE_4["layer_types"])
        if variant.startswith("gemma4"):
            tokenizer = tiny.sentencepiece_tokenizer()
            tokenizer.backend_tokenizer.save(str(plain / "tokenizer.json"))
            padding = [f"<unused{i}>" for i in range(tiny.VOCAB_SIZE - len(tokenizer))]
            padded = Tokenizer.from_file(str(plain / "tokenizer.json"))
            padded.add_tokens(padding)
            padded.save(str(plain / "tokenizer.json"))
        elif variant not in BYTE_LEVEL:
            (plain / "tokenizer.model").write_bytes(pieces)
        folder.mkdir()
        runs.append([str(plain), "--outtype", "f32", "--outfile", f"{folder}/m.gguf", *options])
        folders[case] = plain, folder
    command = [sys.executable, Path(__file__).with_name("convert.py"), *map(json.dumps, runs)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(LLAMA_CPP)}, check=True)
    return folders


@pytest.mark.parametrize("case", CASES)
def test_each_family_gives_the_originals_logits(converted, case):
    plain, folder = converted[case]
    laid_out = resolve_model(folder, Settings()).checkpoint.folder
    assert_matches_oracle(native_runner(laid_out, make_ops()), tiny.Oracle(plain), PROMPTS, 3)
    info = info_for(folder, fallback=False)
    assert (info["backend"], info["warnings"]) == ("native", [])


@pytest.mark.parametrize("case", ["llama", "qwen2", "granite"])
def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(converted, case):
    plain, folder = converted[case]
    ours = load_tokenizer(resolve_model(folder, Settings()).checkpoint, Settings()).pretrained
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(plain / "tokenizer.model"))
    for text in (tiny.TEXT, "the  lighthouses\tof  Ωmega\n\n 12"):
        assert (ids := ours.encode(text, add_special_tokens=False)) == theirs.encode(text)
        assert ours.decode(ids) == text


@pytest.mark.parametrize(("architecture", "count"), [("refact", 2), ("granitemoe", 3)])
def test_granite_does_not_split_digits_off_first_as_refact_does(tmp_path, architecture, count):
    file = GgufFile(LLAMA_CPP / "models/ggml-vocab-refact.gguf")
    file.metadata["general.architecture"] = architecture
    write_tokenizer(file, tmp_path)
    assert len(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("   3")) == count


def test_gemma_4_has_its_bos_whatever_the_file_says(tmp_path):
    file = GgufFile(LLAMA_CPP / "models/ggml-vocab-gemma-4.gguf")
    file.metadata["tokenizer.ggml.add_bos_token"] = False
    write_tokenizer(file, tmp_path)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("Hi").tokens[0] == "<bos>"


@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact"]
)
def test_a_published_vocabulary_gives_the_ids_that_llama_cpp_recorded_from_the_original(
    tmp_path, name
):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    write_tokenizer(GgufFile(path), tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # these were recorded without the NFC that transformers' class applies
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == list(map(int, line.split())), text
        assert tokenizer.decode(ids) == text
