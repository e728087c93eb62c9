"""Falcon in the manner of 2023: no `position_ids`, `get_head_mask`, and caches that are tuples."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

ROTARY_BASE = 10000


class Config(PretrainedConfig):
    model_type = "RefinedWebModel"
    n_head_kv = None  # the 40B model has it, and a norm for each branch


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads, self.groups = config.hidden_size, config.n_head, config.n_head_kv or 1
        self.size = width // self.heads
        self.norms = ["ln_attn", "ln_mlp"] if config.n_head_kv else ["input_layernorm"]
        for name in self.norms:
            self.add_module(name, nn.LayerNorm(width))
        fused = nn.Linear(width, (self.heads + 2 * self.groups) * self.size, bias=False)
        self.self_attention = nn.ModuleDict(
            {"query_key_value": fused, "dense": nn.Linear(width, width, bias=False)}
        )
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.ModuleDict({"dense_h_to_4h": up, "dense_4h_to_h": down})
        speeds = ROTARY_BASE ** -(torch.arange(0, self.size, 2).float() / self.size)
        self.register_buffer("speeds", speeds, persistent=False)

    def turn(self, x, start):
        angles = torch.arange(start, start + x.shape[-2])[:, None] * self.speeds
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def forward(self, x, past, bias):
        rows, length, _ = x.shape
        normed = [getattr(self, name)(x) for name in self.norms]
        fused = self.self_attention.query_key_value(normed[0])
        fused = fused.view(rows, length, self.groups, -1, self.size).permute(0, 2, 3, 1, 4)
        start = past[0].shape[1] if past else 0
        queries = self.turn(fused[:, :, :-2], start)
        keys, values = (
            self.turn(fused[:, :, -2], start).flatten(0, 1),
            fused[:, :, -1].flatten(0, 1),
        )
        if past:  # each [rows * groups, time, size]
            keys, values = torch.cat([past[0], keys], 1), torch.cat([past[1], values], 1)
        k, v = (t.view(rows, self.groups, 1, -1, self.size) for t in (keys, values))
        weights = (queries @ k.mT / self.size**0.5 + bias[:, None]).softmax(-1)
        attended = (weights @ v).permute(0, 3, 1, 2, 4).flatten(2)
        inner = nn.functional.gelu(self.mlp.dense_h_to_4h(normed[-1]))
        return x + self.self_attention.dense(attended) + self.mlp.dense_4h_to_h(inner), (
            keys,
            values,
        )


class RWForCausalLM(PreTrainedModel):
    config_class = Config
    base_model_prefix = "transformer"
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        config.is_decoder = True
        self.transformer = nn.ModuleDict(
            {
                "word_embeddings": nn.Embedding(config.vocab_size, config.hidden_size),
                "h": nn.ModuleList(Block(config) for _ in range(config.n_layer)),
                "ln_f": nn.LayerNorm(config.hidden_size),
            }
        )
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module):
        """The tests draw their own."""

    def get_input_embeddings(self):
        return self.transformer.word_embeddings

    def get_output_embeddings(self):
        return self.lm_head

    def forward(
        self,
        input_ids,
        past_key_values=None,
        attention_mask=None,
        head_mask=None,
        use_cache=None,
        return_dict=None,
        **others,
    ):
        if others:
            raise ValueError(f"Got unexpected arguments: {others}")
        if not isinstance(past_key_values, tuple | None):
            raise TypeError("the cache must be a tuple")
        pasts = past_key_values or (None,) * self.config.n_layer
        if attention_mask is None:
            start = pasts[0][0].shape[1] if past_key_values else 0
            attention_mask = torch.ones(len(input_ids), start + input_ids.shape[1])
        bias = self.get_extended_attention_mask(attention_mask, input_ids.shape)
        head_masks = self.get_head_mask(head_mask, self.config.n_layer)
        x, presents = self.transformer.word_embeddings(input_ids), ()
        for block, past, _ in zip(self.transformer.h, pasts, head_masks, strict=True):
            x, present = block(x, past, bias)
            presents += (present,)
        logits = self.lm_head(self.transformer.ln_f(x))
        if not return_dict:
            return logits, presents
        return CausalLMOutputWithPast(
            logits=logits, past_key_values=presents if use_cache else None
        )
