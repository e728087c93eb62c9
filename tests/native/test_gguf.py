"""GGUF files, against transformers on the weights as the `gguf` package dequantises them."""

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from rollserve.artifacts.gguf_files import choose_gguf_model, gguf_models_among
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.loading.gguf.file import GgufFile
from rollserve.loading.gguf.tokenizer import end_token_ids, write_tokenizer
from rollserve.loading.model import resolve_model
from rollserve.proof.error import relative_error
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.ggml_types import DENSE_TYPES, QUANTIZED_TYPES
from tests.scale.test_shards import InThreads
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as
from tests.support.gguf_files import save_gguf
from tests.support.proving import engine_for, info_for, tokens_of
from tests.support.server import Server
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

PROMPTS = random_prompts([3, 30], tiny.VOCAB_SIZE)


def like_q4_k_m(name):
    return "Q6_K" if "v_proj" in name or "lm_head" in name else "Q4_K"


@pytest.mark.parametrize("type_name", [*DENSE_TYPES, *QUANTIZED_TYPES])
def test_each_type_has_the_packages_weights_and_their_logits(tmp_path, type_name):
    oracle = save_gguf(tmp_path / "plain", tmp_path / "m.gguf", type_name)
    ours, theirs = resolve_model(tmp_path, Settings()).checkpoint, Checkpoint(tmp_path / "plain")
    assert ours.entries.keys() == theirs.entries.keys()
    assert all(torch.equal(ours.read(name).float(), theirs.read(name)) for name in ours.entries)
    whole = greedy(native_runner(ours.folder, make_ops()), PROMPTS, 1).logits
    ranks = greedy(InThreads(ours.folder, 2), PROMPTS, 1).logits
    for prompt, *both in zip(PROMPTS, whole, ranks, strict=True):
        expected = oracle.logits(prompt)[-1:]
        assert max(relative_error(logits, expected) for logits in both) < 1e-3


def test_a_file_serves_alone_with_its_own_tokenizer_template_and_sampling(tmp_path):
    file, metadata = tmp_path / "Tiny.GGUF", {"general.sampling.temp": 0.6}
    oracle = save_gguf(tmp_path / "plain", file, like_q4_k_m, metadata)
    (tmp_path / "model.py").write_text("raise SystemExit('What lies beside the file is not run')")
    (tmp_path / "chat_template.jinja").write_text("Nor is it rendered")
    with Server("Tiny.GGUF", "--dtype", "fp32", cwd=tmp_path) as server:
        assert_answers_as(server, oracle)
        assert (server.info["quantize"], server.info["warnings"]) == ("Q4_K, Q6_K", [])
        assert server.info["generation_defaults"] == {"temperature": 0.6}
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert (
            server.post(chat, "/chat_tokenize").json()["templated_text"]
            == "<s>[user] Hi[assistant]"
        )


def test_parts_of_other_types_are_the_same_in_any_batch_and_take_an_adapter(tmp_path):
    plain, file, adapter = tmp_path / "plain", tmp_path / "m.gguf", tmp_path / "adapter"
    types = {"k_proj": "F16", "v_proj": "Q8_0", "gate_proj": "Q5_0"}
    save_gguf(plain, file, lambda name: types.get(name.split(".")[-2], "Q4_0"))
    runner = native_runner(
        resolve_model(tmp_path, Settings()).checkpoint.folder, make_ops(mixed=True)
    )
    together = greedy(runner, PROMPTS, 3, every=1, budget=7).logits
    for prompt, logits in zip(PROMPTS, together, strict=True):
        np.testing.assert_array_equal(logits, greedy(runner, [prompt], 3).logits[0])
    oracle = save_adapter(plain, adapter)
    ours = tokens_of(adapter, "The ferry", 8, model_id=str(file), dtype="fp32")
    assert ours == oracle.tokens("The ferry", 8)
    with pytest.raises(StartupError, match=r"option.enable_lora.*Remove that"):
        info_for(adapter, model_id=str(file), enable_lora=True)


def test_an_unquantised_file_can_be_quantised_or_draft(tmp_path):
    save_gguf(tmp_path / "plain", file := tmp_path / "m.gguf", "BF16")
    info = info_for(tmp_path, quantize="int8", speculative_draft_model=str(file))
    assert (info["quantize"], info["draft_model"]) == ("int8", str(file))


def test_a_reply_ends_at_the_end_of_a_turn_too(tmp_path):
    save_gguf(tmp_path / "plain", tmp_path / "m.gguf", "F16", {"tokenizer.ggml.eot_token_id": 77})
    with engine_for(tmp_path) as (started, _):
        assert started.model_info.eos_token_ids == {tiny.EOS, 77}


def chat_of(folder, **settings):
    with engine_for(folder, **settings) as (started, _):
        tokenizer = started.model_info.tokenizer.pretrained
    return tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)


@pytest.mark.parametrize("start", ["", "<s>", "{{ bos_token }}"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_has_one_bos_whether_the_template_or_the_file_adds_it(tmp_path, start, adds_bos):
    metadata = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    metadata["tokenizer.ggml.add_bos_token"] = adds_bos
    save_gguf(tmp_path / "plain", tmp_path / "m.gguf", "F16", metadata)
    assert chat_of(tmp_path) == ("<s>Hi" if start or adds_bos else "Hi")


def test_its_template_serves_with_another_tokenizer_unless_one_is_deployed_beside_it(tmp_path):
    save_gguf(tmp_path / "plain", tmp_path / "m.gguf", "F16", {"tokenizer.chat_template": "<s>Own"})
    assert chat_of(tmp_path, tokenizer="plain") == "<s>Own"
    (tmp_path / "chat_template.jinja").write_text("Deployed")
    assert chat_of(tmp_path) == "Deployed"


def test_a_turns_markers_are_special_whatever_type_the_file_gives_them(tmp_path):
    save_gguf(tmp_path / "plain", path := tmp_path / "m.gguf", "F16")
    file, start = GgufFile(path), tiny.VOCAB_SIZE
    file.metadata["tokenizer.ggml.tokens"] += ["<start_of_turn>", "<end_of_turn>"]
    file.metadata["tokenizer.ggml.token_type"] += [gguf.TokenType.NORMAL] * 2
    write_tokenizer(file, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode("<start_of_turn><end_of_turn>").ids == [tiny.BOS, start, start + 1]
    assert end_token_ids(file) == [tiny.EOS, start + 1]


def test_a_type_that_the_package_does_not_know_is_not_taken_for_damage(tmp_path):
    save_gguf(tmp_path / "plain", file := tmp_path / "m.gguf", "Q4_0")
    gguf.GGUFReader(file, "r+").tensors[0].field.parts[4][0] = 31  # which was Q4_0_4_4
    with pytest.raises(StartupError, match=r"type numbered 31.*such as Q4_K_M"):
        info_for(tmp_path)
    with pytest.raises(StartupError, match=r"no file .*n\.gguf\. Its folder has m\.gguf"):
        info_for(tmp_path, model_id="n.gguf")


@pytest.mark.parametrize(
    ("types", "metadata", "words"),
    [
        ("IQ2_XXS", {}, "IQ2_XXS.*such as Q4_K_M"),
        ("Q8_0", {"general.type": "adapter"}, "adapter, not model.*PEFT"),
        ("Q8_0", {"general.architecture": "rwkv7"}, "architecture is rwkv7.*safetensors"),
        ("Q8_0", {"llama.attention.clamp_kqv": 8.0}, "attention.clamp_kqv is not implemented"),
        ("Q8_0", {"llama.pooling_type": 1}, "pooling_type=1 is not implemented"),
        ("Q8_0", {"llama.attention.head_count_kv": 4}, "Cannot serve"),
        ("Q8_0", {"split.count": 3}, "one of 3 parts"),
        ("Q8_0", {"tokenizer.ggml.pre": "wombat"}, "'wombat', is unknown. Set option.tokenizer"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(tmp_path, types, metadata, words):
    save_gguf(tmp_path / "plain", tmp_path / "m.gguf", types, metadata)
    with pytest.raises(StartupError, match=words):
        info_for(tmp_path)
    if "tokenizer" in words:
        assert info_for(tmp_path, tokenizer="plain")["backend"] == "native"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-5000], "cut short"),
        (lambda data: data[:300], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: data[:-100_000] + bytes(100_000), "half-written"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, words):
    save_gguf(tmp_path / "plain", file := tmp_path / "m.gguf", "Q8_0")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=words):
        info_for(tmp_path)


def test_any_part_names_a_split_file_and_a_missing_one_is_named(tmp_path):
    save_gguf(tmp_path / "plain", tmp_path / "m.gguf", "Q8_0", split_max_tensors=8)
    assert info_for(tmp_path, model_id="m-00002-of-00003.gguf")["quantize"] == "Q8_0"
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(StartupError, match=r"m-00003-of-00003\.gguf is missing"):
        info_for(tmp_path)


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("F16", "m_f16.gguf"),
        ("Q6_K", "Q6_K/m.Q6_K-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("Q8_0", "m_v2_Q8_0.gguf"),
        ("IQ4_XS", "m-imatrix-IQ4_XS.gguf"),
        ("imatrix", None),
        ("Q4_K", None),
        ("K_M", None),
        (None, None),
    ],
)
def test_a_quantisation_names_one_file(wanted, chosen):
    names = ["m-Q4_K_M", "m-UD-Q4_K_M", "m_f16", "m-BF16", "mmproj-F16", "._m_f16", "m-Q6_K_L"]
    names += ["Q6_K/m.Q6_K-00001-of-00002", "Q6_K/m.Q6_K-00002-of-00002"]
    names += ["m-Q4_K_M-00001-of-00002", "m_v2_Q8_0", "m-imatrix-IQ4_XS", "m.imatrix"]
    models = gguf_models_among(f"{name}.gguf" for name in names)
    if chosen:
        assert choose_gguf_model(models, wanted, "It", "") == chosen
    else:
        with pytest.raises(StartupError, match=r"It has .*m-Q4_K_M\.gguf.*Choose"):
            choose_gguf_model(models, wanted, "It", "Choose")
