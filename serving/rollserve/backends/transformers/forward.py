"""Calls a model's `forward` with the arguments that its signature names, and no others."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollserve.backends.transformers.compat import CACHE_NAMES, cache_offset
from rollserve.backends.transformers.tower import EncodedImages
from rollserve.errors import UnsupportedModelError


class State(NamedTuple):
    """What a model carries from one call to the next: its cache, and any encoder's output."""

    cache: Any
    encoded: Tensor | None  # an encoder's output


class Padding(NamedTuple):
    """Attention masks for rows that are padded on the left: 1 where a position is real."""

    target: Tensor | None  # [rows, cached + new]; None if the cache has no positions
    source: Tensor | None  # [rows, source]


class Forward:
    """Calls a model, with or without its cache.

    The *target* is the tokens that a decoder reads. An encoder-decoder model also has a *source*,
    which its encoder reads.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        parameters = inspect.signature(model.forward).parameters
        self._names = set(parameters)
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            self._names.add("use_cache")  # configs saved in training often turn the cache off
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), None)
        self._cache_offset = cache_offset(model.config)
        self.encoder_decoder = "decoder_input_ids" in parameters
        self._target = "decoder_" if self.encoder_decoder else ""
        self.target_prefix = [_decoder_start(model)] if self.encoder_decoder else []
        self.long_rope_after = _long_rope_after(model.config)

    def split(self, token_ids: Sequence[int], prompt_length: int) -> tuple[list[int], list[int]]:
        """Splits a sequence into its source and its target."""
        if not self.encoder_decoder:
            return [], list(token_ids)
        return list(token_ids[:prompt_length]), [*self.target_prefix, *token_ids[prompt_length:]]

    def uncached(
        self, source: list[int], target: list[int], keep: int, positions: list[int] | None = None
    ) -> Tensor:
        """Returns the logits of the last `keep` tokens, from one pass with no cache."""
        target_ids = self._tensor([target])
        arguments = {
            "input_ids": self._tensor([source]),
            f"{self._target}input_ids": target_ids,
            f"{self._target}attention_mask": torch.ones_like(target_ids),
            "position_ids": self._tensor([positions]) if positions else None,
        }
        logits: Tensor = self._call(arguments, use_cache=False, keep=keep).logits
        return logits[0, -keep:].clone()  # a view would keep every row in memory

    def beginning_of(self, length: int, target: list[int], keep: int) -> Tensor:
        """Returns what `uncached` does, with the rotary frequencies of a sequence of `length`."""
        # transformers scales for the furthest position that it sees, so a spare token goes there.
        positions = [*range(len(target)), length - 1]
        return self.uncached([], [*target, 0], keep + 1, positions)[:-1]

    def cached(
        self,
        sources: list[list[int]],
        targets: list[list[int]],
        state: State | None,
        num_cached: int,
        padding: Padding | None = None,
        keep: int = 1,
        offsets: Sequence[int] = (),
    ) -> tuple[Tensor, State]:
        """Runs new tokens on top of a cache, and returns their logits and the new state.

        The logits are [rows, keep, vocabulary]. With no `padding`, the model works out positions.
        Each row's are moved by its one of `offsets`, as M-RoPE's are after an image.
        """
        if self._cache_name is None:
            raise UnsupportedModelError("its forward takes no cache")
        target_ids = self._tensor(targets)
        arguments: dict[str, Any] = {
            f"{self._target}input_ids": target_ids,
            self._cache_name: state.cache if state else None,
        }
        if state:
            new = torch.arange(target_ids.shape[1], device=self.device)
            arguments["cache_position"] = new + num_cached + self._cache_offset
        if self.encoder_decoder and state:
            arguments["encoder_outputs"] = (state.encoded,)
        elif self.encoder_decoder:
            arguments["input_ids"] = self._tensor(sources)
        if padding:
            arguments["attention_mask"] = padding.source
            arguments[f"{self._target}attention_mask"] = padding.target
            if padding.target is not None:
                positions = padding.target.cumsum(1)[:, num_cached:] - 1
                arguments[f"{self._target}position_ids"] = positions
        if any(offsets):
            usual = arguments.get("position_ids", arguments["cache_position"])
            arguments["position_ids"] = usual + self._tensor([list(offsets)]).t()
        return self._logits_and_state(self._call(arguments, use_cache=True, keep=keep), keep)

    def with_images(self, prompt: list[int], images: EncodedImages) -> tuple[Tensor, State]:
        """Runs a whole prompt, as `cached` would. The tower has run already, on another thread."""
        base, token_ids = self.model.base_model, self._tensor([prompt])
        arguments = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        arguments |= {"pixel_values": torch.empty(0), **images.arguments}
        base.get_image_features = lambda *_, **__: images.output
        try:
            return self._logits_and_state(self._call(arguments, use_cache=True, keep=1), 1)
        finally:
            del base.get_image_features
            base.rope_deltas = None  # which Qwen's models would add to the next call's positions

    def _logits_and_state(self, output: Any, keep: int) -> tuple[Tensor, State]:
        caches = (getattr(output, name, None) for name in CACHE_NAMES)
        cache = next((found for found in caches if found is not None), None)
        if cache is None:
            raise UnsupportedModelError("its forward returns no cache")
        encoded = output.encoder_last_hidden_state if self.encoder_decoder else None
        return output.logits[:, -keep:].clone(), State(cache, encoded)

    def unpadded(
        self, token_ids: Tensor, positions: Tensor, rows: Tensor, cache: Any = None
    ) -> Tensor:
        """Runs tokens of any sequences as one row, for paged attention. Returns `rows`' logits."""
        arguments = {
            "input_ids": token_ids[None].long(),
            # Without a mask, transformers would look for the sequences' ends in the positions.
            "attention_mask": torch.ones(1, len(token_ids), dtype=torch.long),
            "position_ids": positions[None].long(),
            "cache_position": positions.long(),
            self._cache_name or "": cache,
        }
        logits: Tensor = self._call(arguments, use_cache=False, keep=rows.long()).logits[0]
        return logits if "logits_to_keep" in self._names else logits[rows]

    @torch.no_grad()
    def _call(self, arguments: dict[str, Any], use_cache: bool, keep: int | Tensor) -> Any:
        arguments |= {"use_cache": use_cache, "return_dict": True, "logits_to_keep": keep}
        return self.model(
            **{k: v for k, v in arguments.items() if k in self._names and v is not None}
        )

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.long, device=self.device)


def _long_rope_after(config: Any) -> int | None:
    """Returns the length past which LongRoPE takes its long factors, for the whole of a batch."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_scaling", None) or {}
    trained = {**rope, **vars(text)}.get("original_max_position_embeddings")
    return trained if "long_factor" in rope else None


def _decoder_start(model: Any) -> int:
    configs = (getattr(model, "generation_config", None), model.config)
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in configs:
            token_id = getattr(config, name, None)
            if token_id is not None:
                return int(token_id)
    raise UnsupportedModelError("its config has no decoder_start_token_id")
