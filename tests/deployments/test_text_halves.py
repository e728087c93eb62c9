"""Checkpoints that also see are served as their text models, in either layout of their tensors."""

from copy import deepcopy

import peft
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.crowd import rungs
from tests.support.proving import engine_for
from tests.support.stepping import assert_matches_oracle, random_prompts

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 72,
}
LLAMA_TOWER = TOWER | dict.fromkeys(
    ("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16
)
CASES = [
    ("gemma3", "gemma3", TOWER),
    (
        "gemma4",
        "gemma4",
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    ("kimi_k25", "deepseek_v3", TOWER),
    ("llama4", "llama4", LLAMA_TOWER),
    ("mistral3", "mistral", TOWER),
    ("mistral3", "ministral3", TOWER),
    ("qwen3_5", "qwen3_5", QWEN_TOWER),
    ("qwen3_5_moe", "qwen3_5_moe", QWEN_TOWER),
]

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="most of these came with transformers 5"
)


class WholeOracle(tiny.Oracle):
    def __init__(self, model):
        self.model = model


def build(model_type, variant, tower):
    text_type, values = deepcopy(tiny.VARIANTS[variant])
    ids = {"vocab_size": tiny.VOCAB_SIZE, "pad_token_id": 1, "eos_token_id": 1, "bos_token_id": 0}
    text = values | ids | {"model_type": text_type}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config={**tower}
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    return tiny.randomise(model)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(("model_type", "variant", "tower"), CASES, ids=[case[1] for case in CASES])
def test_logits_match_those_of_the_whole_model(tmp_path, model_type, variant, tower, as_published):
    model = build(model_type, variant, tower)
    model.save_pretrained(tmp_path, save_original_format=as_published)
    tiny.byte_level_tokenizer().save_pretrained(tmp_path)
    with engine_for(tmp_path) as (started, info):
        assert rungs(info) == ["native tuned passed"]
        assert {check["result"] for check in info["rungs"][0]["checks"]} == {"passed"}
        prompts = random_prompts([2, 40], tiny.VOCAB_SIZE)
        assert_matches_oracle(started.runner, WholeOracle(model), prompts, num_blocks=8)


def test_an_adapter_of_the_whole_model_applies_to_its_text_half(tmp_path):
    model, base, adapter = build(*CASES[0]), tmp_path / "base", tmp_path / "adapter"
    model.save_pretrained(base)
    tiny.byte_level_tokenizer().save_pretrained(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(model, config)).save_pretrained(adapter)
    with engine_for(base) as (started, _):
        lora, prompts = started.runner.load_adapter(adapter), random_prompts([9], tiny.VOCAB_SIZE)
        assert_matches_oracle(
            started.runner, WholeOracle(model), prompts, num_blocks=8, adapters=[lora.digest]
        )
