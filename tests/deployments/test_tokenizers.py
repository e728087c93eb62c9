"""Tokenizers and chat templates in each form that they are published in."""

import json
import shutil
from importlib.resources import files

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support import tiny
from tests.support.proving import engine_for, reply_of, tokens_of
from tests.support.server import Server
from tests.support.variants import LLAMA

MESSAGES = [{"role": "user", "content": "Le café était fermé?"}]
CHAT = {"messages": MESSAGES, "temperature": 0, "max_tokens": 8}


def without_a_tokenizer(folder, vocab_size):
    tiny.save("mistral", folder, vocab_size=vocab_size, bos_token_id=1, eos_token_id=2)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return folder


def ids_of(response):
    assert response.status_code == 200, response.text
    tokens = response.json()
    return [
        t["id"] for t in (tokens["tokenize_response"] if "templated_text" in tokens else tokens)
    ]


def content_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}]
)
def test_only_tokenizer_model(tmp_path, config):
    model = without_a_tokenizer(tmp_path, 32000) / "tokenizer.model"
    shutil.copy(files("mistral_common") / "data/tokenizer.model.v1", model)
    if config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode(tiny.TEXT, add_bos=True)
    assert ids_of(reply_of(tmp_path, {"inputs": tiny.TEXT}, "/tokenize")) == expected


def test_only_spiece_model_and_a_task_with_a_prefix(tmp_path):
    wanted = ["config.json", "generation_config.json", "model.safetensors", "spiece.model"]
    for name in wanted:
        shutil.copy(huggingface_hub.hf_hub_download("google-t5/t5-small", name), tmp_path)
    oracle, text = tiny.Oracle("google-t5/t5-small"), "The house is small."
    env = {
        "HF_TASK": "translation_en_to_de",
        "OPTION_ROLLING_BATCH": "disable",
        "OPTION_OVERRIDE_GENERATION_CONFIG": '{"num_beams": 1}',
    }
    expected = oracle.text(prefixed := f"translate English to German: {text}", 30)
    assert expected == "Das Haus ist klein."
    with Server(tmp_path, env=env) as server:
        for prompt in (text, prefixed):
            assert server.generate(prompt)[0]["translation_text"] == expected


@pytest.mark.skipif(transformers.__version__ < "5", reason="4.57 cannot convert the file")
@pytest.mark.parametrize("converted_too", [False, True])
def test_tekken(tmp_path, converted_too):
    tekken = without_a_tokenizer(tmp_path, 131072) / "tekken.json"
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tekken)
    own = MistralTokenizer.from_file(tekken)
    expected = own.encode_chat_completion(ChatCompletionRequest(messages=MESSAGES)).tokens
    if converted_too:
        with engine_for(tmp_path) as (started, _):
            started.model_info.tokenizer.pretrained.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    reply = model.generate(torch.tensor([expected]), max_new_tokens=8, pad_token_id=0)
    reply = reply[0, len(expected) :]
    with Server(tmp_path) as server:
        assert ids_of(server.post(CHAT, "/chat_tokenize")) == expected
        assert content_of(server.post(CHAT, "/v1/chat/completions")) == own.decode(reply.tolist())
        assert server.generate("Gulls", guided_choice=["terns"])["generated_text"] == "terns"
        plain = own.instruct_tokenizer.tokenizer.encode(tiny.TEXT, bos=True, eos=False)
        assert ids_of(server.post({"inputs": tiny.TEXT}, "/tokenize")) == plain


def test_the_tokenizer_setting(folder, tmp_path):
    (other := tiny.sentencepiece_tokenizer()).save_pretrained(tmp_path / "other")
    response = reply_of(folder, {"inputs": "the gull"}, "/tokenize", tokenizer=tmp_path / "other")
    assert ids_of(response) == other.encode("the gull")


PARTS_ONLY = """{{ bos_token }}{% for message in messages %}[{{ message.role }}]
{%- for part in message.content %}{% if part.type == "text" %}{{ part.text }}{% endif %}{% endfor %}
{%- endfor %}[assistant]"""
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def save_vision_model(model_type, folder):
    text = LLAMA | {"vocab_size": tiny.VOCAB_SIZE, "head_dim": 12}
    text |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(VISION)
    )
    model = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    return model


def generated(model, prompt, count):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def test_a_vision_checkpoint_and_its_processors_template(tmp_path):
    model, tokenizer = save_vision_model("mistral3", tmp_path), tiny.byte_level_tokenizer()
    prompt = tokenizer.encode(f"[user]{MESSAGES[0]['content']}[assistant]")
    expected = tokenizer.decode(generated(model, prompt, 8), skip_special_tokens=True)
    with Server(tmp_path) as server:
        assert content_of(server.post(CHAT, "/v1/chat/completions")) == expected
        refused = server.post({"inputs": "![](https://example.com/a.png) What?"}, "/generate")
        assert (refused.status_code, "has an image" in refused.text) == (422, True)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "idefics3"])
def test_other_vision_checkpoints(tmp_path, model_type):
    model, prompt = save_vision_model(model_type, tmp_path), tiny.TEXT[:40]
    expected = generated(model, tiny.byte_level_tokenizer().encode(prompt), 8)
    assert tokens_of(tmp_path, prompt, 8) == expected


def test_the_saved_rules_for_words_outrank_those_of_gpt2s_class(tmp_path):
    """SmolLM2's are of this kind."""
    file = tiny.save("llama", tmp_path) / "tokenizer.json"
    saved = tokenizers.Tokenizer.from_file(str(file))
    plain = saved.encode("the ferry").ids
    steps = [tokenizers.pre_tokenizers.Split("e", "isolated"), saved.pre_tokenizer]
    saved.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    saved.save(str(file))
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with engine_for(tmp_path) as (started, _):
        ours = started.model_info.tokenizer.pretrained.encode("the ferry")
    assert ours == saved.encode("the ferry").ids != plain
