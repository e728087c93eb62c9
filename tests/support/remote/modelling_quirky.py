"""An architecture that nobody knows, with the two caches that have broken most servers.

`fused` is one [rows, time, key + value] tensor for each layer, shared by all heads.
`folded` is keys as [rows * heads, size, time] beside values as [rows * heads, time, size].
"""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

HEADS, SIZE, LAYERS = 3, 5, 2  # the very sizes that the probes of a cache's layout use
WIDTH = HEADS * SIZE


class Config(PretrainedConfig):
    model_type = "quirky"
    max_position_embeddings = 512


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.fused = config.cache_form == "fused"
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * (SIZE if self.fused else WIDTH))

    def forward(self, x, past, visible):
        normed = self.norm(x)
        queries = self.query(normed).unflatten(-1, (HEADS, SIZE)).transpose(1, 2)
        new = self.key_value(normed)
        if self.fused:
            present = new if past is None else torch.cat([past, new], 1)
            keys, values = present[:, None].chunk(2, -1)
        else:
            keys, values = new.unflatten(-1, (HEADS, -1)).transpose(1, 2).flatten(0, 1).chunk(2, -1)
            if past:
                keys, values = torch.cat([past[0].mT, keys], 1), torch.cat([past[1], values], 1)
            present = keys.mT, values
            keys, values = keys.unflatten(0, (-1, HEADS)), values.unflatten(0, (-1, HEADS))
        weights = (queries @ keys.mT).masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        return x + self.out((weights @ values).transpose(1, 2).flatten(2)).tanh(), present


class QuirkyLM(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, WIDTH)
        self.places = nn.Embedding(config.max_position_embeddings, WIDTH)
        self.blocks = nn.ModuleList(Block(config) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, config.vocab_size)

    def forward(
        self,
        input_ids,
        past_key_values=None,
        attention_mask=None,
        position_ids=None,
        return_dict=True,
    ):
        pasts, length = past_key_values or (None,) * LAYERS, input_ids.shape[1]
        start = pasts[0][-1].shape[-2] if past_key_values else 0
        if position_ids is None:
            position_ids = torch.arange(start, start + length)
        visible = torch.ones(1, length, start + length).tril(start).bool()
        if attention_mask is not None:
            visible = visible & attention_mask[:, None].bool()
        x, presents = self.tokens(input_ids) + self.places(position_ids), ()
        for block, past in zip(self.blocks, pasts, strict=True):
            x, present = block(x, past, visible)
            presents += (present,)
        return CausalLMOutputWithPast(logits=self.head(x), past_key_values=presents)
