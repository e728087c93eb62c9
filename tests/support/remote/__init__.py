"""Checkpoints that ship their own code. Each module here stands alone, as such code must."""

import importlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from rollserve.backends.transformers.compat import build_uninitialised, restore_old_api
from tests.support import tiny

RW = {"model_type": "RefinedWebModel", "hidden_size": 72, "n_head": 6, "n_layer": 3}
RW |= {"multi_query": True, "parallel_attn": True, "alibi": False, "bias": False}
RW |= {"tie_word_embeddings": False}
ROPE = {"alibi": False, "rope": True, "rope_theta": 500, "qk_ln": True, "clip_qkv": 2.5}
MPT = {"model_type": "mpt", "d_model": 72, "n_heads": 6, "n_layers": 3, "max_seq_len": 256}

# A name, then the module, its model class and the config.
MODELS = {
    "rw-7b": ("modelling_rw", "RWForCausalLM", RW),
    "rw-40b": ("modelling_rw", "RWForCausalLM", RW | {"model_type": "RefinedWeb", "n_head_kv": 2}),
    "mpt-rope": ("modelling_mpt", "MPTForCausalLM", MPT | {"attn_config": ROPE, "no_bias": True}),
    "fused": ("modelling_quirky", "QuirkyLM", {"model_type": "quirky", "cache_form": "fused"}),
    "folded": ("modelling_quirky", "QuirkyLM", {"model_type": "quirky", "cache_form": "folded"}),
}


def _build(config):
    restore_old_api()
    name, class_name = config["auto_map"]["AutoModelForCausalLM"].split(".")
    module = importlib.import_module(f"{__name__}.{name}")
    return module, build_uninitialised(getattr(module, class_name), module.Config(**config)).eval()


def save(name, folder, **overrides):
    module_name, class_name, values = MODELS[name]
    config = values | {"vocab_size": tiny.VOCAB_SIZE, "eos_token_id": tiny.EOS} | overrides
    config["architectures"] = [class_name]
    config["auto_map"] = {
        "AutoConfig": f"{module_name}.Config",
        "AutoModelForCausalLM": f"{module_name}.{class_name}",
    }
    module, model = _build(config)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny.randomise(model).state_dict(), folder / "model.safetensors", {"format": "pt"})
    shutil.copy(module.__file__, folder)
    return folder


class Oracle:
    """The model's own code, with no cache and no batch."""

    def __init__(self, folder):
        self.tokenizer = tiny.byte_level_tokenizer()
        _, self.model = _build(json.loads((folder / "config.json").read_text()))
        self.model.load_state_dict(load_file(folder / "model.safetensors"))

    @torch.no_grad()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids]), return_dict=True).logits[0].numpy()

    def text(self, prompt, max_new_tokens):
        prompt, reply = self.tokenizer.encode(prompt), []
        while len(reply) < max_new_tokens and tiny.EOS not in reply:
            reply.append(int(self.logits(prompt + reply)[-1].argmax()))
        return self.tokenizer.decode(
            reply, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
