"""A checkpoint's processor in transformers, which turns an image into pixels and tokens."""

import inspect
import json
import sys
from copy import deepcopy
from importlib import import_module
from typing import Any

import transformers

from rollserve.backends.reference_config import ReferenceConfig
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.loading import library_config
from rollserve.config.settings import Settings
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import RequestError, UnsupportedModelError, describe, is_out_of_memory
from rollserve.files import read_json
from rollserve.images.decode import decode_image
from rollserve.weights.checkpoint import Checkpoint


class LibraryImageProcessor:
    """transformers' processor, called on one image at a time so that none is padded to another."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings) -> None:
        if compat.VERSION.startswith("4."):
            raise UnsupportedModelError("images need transformers 5")
        self.config = library_config(ReferenceConfig(checkpoint.config))
        self._processor = _load(checkpoint, self.config, tokenizer)
        self._tokenizer = tokenizer
        self.options: dict[str, Any] = json.loads(settings.mm_processor_kwargs)
        self.placeholder = str(self._processor.image_token)
        markers = (getattr(self.config, f"vision_{end}_token_id", None) for end in ("start", "end"))
        self.inline = self.placeholder.join(tokenizer.decode([i] if i else []) for i in markers)
        self.token_id: int = self.config.image_token_id

    @property
    def splits_images(self) -> bool:
        return hasattr(self._processor.image_processor, "do_image_splitting")

    def inputs(self, data: bytes) -> dict[str, Any]:
        """Returns the model's arguments for a prompt of this image alone."""
        image = decode_image(data)
        try:
            return dict(
                self._processor(
                    images=[image],
                    text=[self.placeholder],
                    add_special_tokens=False,
                    return_tensors="pt",
                    **self.options,
                )
            )
        except Exception as error:  # as for one that is far wider than it is high
            if is_out_of_memory(error):
                raise
            raise RequestError(f"is refused by the model's processor: {describe(error)}") from None

    def expand(self, data: bytes) -> tuple[str, int]:
        token_ids = self.inputs(data)["input_ids"][0].tolist()
        return self._tokenizer.decode(token_ids), token_ids.count(self.token_id)


def processor_class(config: Any) -> Any:
    """Returns transformers' processor class for a config.

    Pixtral's imports one function from a module that needs torchvision. Where that is missing, the
    PIL version of the module, which has the same function, takes its place.
    """
    found = transformers.PROCESSOR_MAPPING[type(config)]
    if found.__name__ != "PixtralProcessor" or transformers.utils.is_torchvision_available():
        return found
    package = "transformers.models.pixtral"
    twin = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules[f"{package}.image_processing_pixtral"] = twin
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def _load(checkpoint: Checkpoint, config: Any, tokenizer: Tokenizer) -> Any:
    """Builds the processor without its parts for video and audio, which need other libraries."""
    file = checkpoint.folder / "processor_config.json"
    whole = processor_class(config)
    parts = dict.fromkeys(whole.get_attributes()) | {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(checkpoint.folder),
        "tokenizer": deepcopy(tokenizer.pretrained),  # to which it may add tokens
    }
    names = inspect.signature(whole.__init__).parameters
    saved = {k: v for k, v in (read_json(file) if file.exists() else {}).items() if k in names}
    unchecked = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**saved | parts)
