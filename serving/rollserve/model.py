"""The built-in handler. To change it, copy this file into your model folder and edit it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollserve.config.fetch import fetch_model
from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.dispatch.start import start_engine
from rollserve.messages import Input, Output
from rollserve.protocols.base import ModelCard
from rollserve.protocols.respond import respond

logger = logging.getLogger(__name__)


class Service:
    """A model behind a rolling batch."""

    initialized = False

    def initialize(self, properties: Mapping[str, Any]) -> None:
        """Load the model that the warm-up call's properties describe."""
        settings = Settings.parse(properties)
        folder = fetch_model(settings, Path(properties.get("model_dir", ".")))
        started = start_engine(folder, settings)
        self.tokenizer = started.tokenizer.pretrained
        self._engine = started.engine
        self._card = ModelCard(
            settings.served_model_name or settings.model_id or folder.name,
            started.tokenizer,
            started.vocab_size,
            started.max_model_len,
            started.eos_token_ids,
            settings.output_formatter,
        )
        self.initialized = True

    def inference(self, inputs: Input) -> Output:
        """Add a request to the batch, and return at once. The Output's body is still to come."""
        return respond(inputs, self._card, self._engine)


_service = Service()


def handle(inputs: Input) -> Output | None:
    if inputs.is_empty():  # the warm-up call
        if not _service.initialized:
            _service.initialize(inputs.get_properties())
        return None
    if not _service.initialized:
        # A request's properties are its caller's headers, which must never choose the model.
        logger.warning("Loading during a request. Pass the warm-up call on, to load before /ping.")
        model_dir = inputs.get_property("model_dir") or "."
        properties = Configuration.gather(Path(model_dir), os.environ).values()
        _service.initialize({**properties, "model_dir": model_dir})
    return _service.inference(inputs)
