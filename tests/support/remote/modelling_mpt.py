"""MPT with rotary positions, `qk_ln` and `clip_qkv`, written plainly from their definitions."""

import torch
from torch import nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class Config(PretrainedConfig):
    model_type = "mpt"


def rotations(positions, size, base):
    """For each position, the matrix that turns dimension i towards i + size / 2."""
    first = torch.arange(size // 2)
    second = first + size // 2
    angles = positions[..., None] / base ** (2 * first / size)
    matrices = torch.zeros(*positions.shape, size, size)
    matrices[..., first, first] = matrices[..., second, second] = angles.cos()
    matrices[..., second, first], matrices[..., first, second] = angles.sin(), -angles.sin()
    return matrices


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads, self.clip = (
            config.d_model,
            config.n_heads,
            config.attn_config["clip_qkv"],
        )
        self.norm_1, self.norm_2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attn, self.ffn = nn.Module(), nn.Module()
        self.attn.Wqkv = nn.Linear(width, 3 * width, bias=False)
        self.attn.q_ln, self.attn.k_ln = (
            nn.LayerNorm(width, bias=False),
            nn.LayerNorm(width, bias=False),
        )
        self.attn.out_proj = nn.Linear(width, width, bias=False)
        self.ffn.up_proj = nn.Linear(width, 4 * width, bias=False)
        self.ffn.down_proj = nn.Linear(4 * width, width, bias=False)

    def forward(self, x, past, visible, rotary_emb_w_meta_info):
        q, k, v = self.attn.Wqkv(self.norm_1(x)).clamp(-self.clip, self.clip).chunk(3, -1)
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)) for t in (self.attn.q_ln(q), self.attn.k_ln(k), v)
        )
        q, k = (torch.einsum("btij,bthj->bthi", rotary_emb_w_meta_info, t) for t in (q, k))
        if past:  # each [rows, time, heads, size]
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        x = x + self.attn.out_proj(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))
        return x + self.ffn.down_proj(functional.gelu(self.ffn.up_proj(self.norm_2(x)))), (k, v)


class MPTForCausalLM(PreTrainedModel):
    config_class = Config
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = nn.Module()
        self.transformer.wte = nn.Embedding(config.vocab_size, config.d_model)
        self.transformer.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.transformer.norm_f = nn.LayerNorm(config.d_model, bias=False)

    def forward(
        self, input_ids, past_key_values=None, attention_mask=None, return_dict=None, use_cache=None
    ):
        config, body, length = self.config, self.transformer, input_ids.shape[1]
        pasts = past_key_values or [None] * config.n_layers
        start = pasts[0][0].shape[1] if past_key_values else 0
        if attention_mask is None:
            attention_mask = torch.ones(len(input_ids), start + length)
        positions = attention_mask.cumsum(1)[:, start:] - 1
        turns = rotations(
            positions, config.d_model // config.n_heads, config.attn_config["rope_theta"]
        )
        visible = (attention_mask[:, None] * torch.ones(length, start + length).tril(start)).bool()
        x, presents = body.wte(input_ids), []
        for block, past in zip(body.blocks, pasts, strict=True):
            x, present = block(x, past, visible, turns)
            presents.append(present)
        logits = body.norm_f(x) @ body.wte.weight.T
        return CausalLMOutputWithPast(logits=logits, past_key_values=presents)
