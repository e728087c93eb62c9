"""The built-in handler. To change it, copy this file into your model folder and edit it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.dispatch.start import start_engine
from rollserve.messages import Input, Output
from rollserve.protocols.respond import respond

logger = logging.getLogger(__name__)


class Service:
    """A model behind a rolling batch."""

    initialized = False

    def initialize(self, properties: Mapping[str, Any]) -> None:
        """Load the model that the warm-up call's properties name, and prove a backend for it."""
        model_dir = Path(properties.get("model_dir", "."))
        self._model = start_engine(model_dir, Settings.parse(properties))
        self.tokenizer = self._model.card.tokenizer.pretrained
        self.initialized = True

    def inference(self, inputs: Input) -> Output:
        """Add a request to the batch, and return at once. The Output's body is still to come."""
        return respond(inputs, self._model.card, self._model.engine)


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
