"""Runs a checkpoint's vision tower, as transformers defines it, apart from its decoder."""

import inspect
import re
from collections.abc import Iterable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any

import torch
import transformers
from cachetools import LRUCache
from torch import Tensor

from rollserve.backends.transformers.image_processor import LibraryImageProcessor
from rollserve.engine.types import PromptImage, Request
from rollserve.errors import UnsupportedModelError, some
from rollserve.kernels.cpu import host
from rollserve.weights.checkpoint import Checkpoint

# The tensors that a tower does without.
_OF_TEXT_OR_AUDIO = re.compile(
    r"language_model\.|text_model\.|lm_head\.|audio|^mtp\.|^model\.(layers|embed_tokens|norm)\."
)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # each is 1 for an image's token
_CACHE_BYTES = 128 << 20  # of outputs, as each turn of a chat sends its images again


@dataclass(frozen=True)
class EncodedImages:
    """The tower's outputs for the images of one prompt."""

    output: Any  # as `get_image_features` returns it
    arguments: dict[str, Tensor]  # that `forward` takes beside that, for the whole prompt
    places: Tensor  # [image tokens]: their positions in the prompt
    pad_token_id: int  # which stands for them, where a decoder looks tokens up
    mrope_positions: Tensor | None = None  # [3, prompt]: in time, row and column
    mrope_offset: int = 0  # from a later token's index to its position, which is the same on all

    @cached_property
    def embeddings(self) -> Tensor:
        """[image tokens, hidden]"""
        return torch.cat([each.flatten(0, -2) for each in self.output.pooler_output])


class Tower:
    """Encodes images on the CPU in fp32, for one thread at a time."""

    def __init__(
        self, checkpoint: Checkpoint, processor: LibraryImageProcessor, keeps_outputs: bool
    ) -> None:
        self._keeps_outputs = keeps_outputs
        self._processor = processor
        self._pad_token_id = processor.config.get_text_config().pad_token_id or 0
        self._model = _without_decoder(checkpoint, processor.config)
        self._names = set(inspect.signature(self._model.get_image_features).parameters)
        self._recent: LRUCache[bytes, tuple[Any, dict[str, Tensor]]] = LRUCache(
            _CACHE_BYTES, lambda entry: min(_CACHE_BYTES, _num_bytes(list(entry[0].values())))
        )

    @torch.no_grad()
    def encode(self, request: Request) -> EncodedImages:
        assert request.images
        try:
            outputs, inputs = zip(
                *(self._encode_one(each, request.salt.owner) for each in request.images.images),
                strict=True,
            )
        finally:
            if not self._keeps_outputs:
                self._recent.clear()
            host.dismiss_openmp_threads()
        prompt = torch.tensor([list(request.prompt)])
        is_image = (prompt == self._processor.token_id).long()
        arguments = {name: is_image for name in _TOKEN_TYPES if name in inputs[0]}
        positions, offset = None, 0
        if "image_grid_thw" in inputs[0]:
            grid = arguments["image_grid_thw"] = torch.cat(
                [own["image_grid_thw"] for own in inputs]
            )
            found, offsets = self._model.get_rope_index(prompt, is_image, image_grid_thw=grid)
            positions, offset = found[:, 0], int(offsets)
        places = is_image[0].nonzero()[:, 0]
        return EncodedImages(
            _joined(outputs), arguments, places, self._pad_token_id, positions, offset
        )

    def _encode_one(self, image: PromptImage, owner: bytes) -> tuple[Any, dict[str, Tensor]]:
        """Returns what a decoder reads of its output, and its inputs but for the pixels."""
        # A hit is quicker, so it is shared no more widely than the prefix cache.
        key = owner + image.digest + repr(self._processor.options).encode()
        if key not in self._recent:
            inputs = self._processor.inputs(image.data)
            given = {name: value for name, value in inputs.items() if name in self._names}
            output = self._model.get_image_features(**given, return_dict=True)
            read = {k: v for k, v in output.items() if k in ("pooler_output", "deepstack_features")}
            small = {name: value for name, value in inputs.items() if "pixel" not in name}
            self._recent[key] = type(output)(**read), small
        return self._recent[key]


def tower_bytes(checkpoint: Checkpoint) -> int:
    shapes = (checkpoint.entries[name].shape for name in _of_the_tower(checkpoint.entries))
    return 4 * sum(map(prod, shapes))


def _of_the_tower(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _OF_TEXT_OR_AUDIO.search(name)]


def _without_decoder(checkpoint: Checkpoint, config: Any) -> Any:
    """Loads transformers' base model, with a decoder of no layers and next to no vocabulary."""
    config = deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers = text.num_kv_shared_layers = text.hidden_size_per_layer_input = 0
    text.vocab_size, text.pad_token_id, config.audio_config = 1, 0, None
    for each in (config, text):
        vars(each).pop("quantization_config", None)  # as `read` has decoded its matrices
    names = _of_the_tower(checkpoint.entries)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # or it would list what the decoder lacks
    try:
        model, found = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[
            type(config)
        ].from_pretrained(
            None,
            config=config,
            state_dict={name: checkpoint.read(name).to(torch.float32, copy=True) for name in names},
            dtype=torch.float32,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := _of_the_tower(found["missing_keys"]):
        raise UnsupportedModelError(f"its vision tower lacks {some(missing)}")
    return model.base_model.eval()


def _joined(outputs: Sequence[Any]) -> Any:
    """Returns the output that the tower would give for these images together."""

    def join(parts: Sequence[Any]) -> Any:  # each is a tensor of rows, or a list of them
        return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain(*parts))

    joined = copy(outputs[0])
    joined.pooler_output = join([output.pooler_output for output in outputs])
    if "deepstack_features" in joined:  # which has those for each of several layers
        by_layer = zip(*(output.deepstack_features for output in outputs), strict=True)
        joined.deepstack_features = list(map(join, by_layer))
    return joined


def _num_bytes(nested: Any) -> int:
    return nested.nbytes if isinstance(nested, Tensor) else sum(map(_num_bytes, nested))
