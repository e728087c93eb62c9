"""The built-in handler. To change it, copy this file into your model folder and edit it.

It imports only `rollserve.api`, which is public, so a copy keeps working after an upgrade.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from rollserve import api
from rollserve.api import Input, Output


class Service:
    """One model, and the batch that serves it."""

    initialized = False
    tokenizer: Any = None
    _latest: ClassVar["Service | None"] = None  # the one that gets the adapters

    def initialize(self, properties: Mapping[str, Any]) -> None:
        """Loads the model that the properties name, on a backend that passes its proof."""
        model = api.find_model(properties)
        self._batch: api.Batch
        if not model.generates:  # an embedder, a classifier or another pipeline
            self._batch = api.start_dynamic_batch(model)
        elif model.family in api.NATIVE_FAMILIES:  # our own decoder and kernels, or on a GPU vLLM's
            self._batch = api.start_native_rolling_batch(model)
        else:  # the model's own `forward`, under our scheduler
            self._batch = api.start_scheduler_rolling_batch(model)
        self.tokenizer = self._batch.tokenizer
        self.initialized = True
        Service._latest = self

    def inference(self, inputs: Input) -> Output:
        """Adds a request to the batch, and returns at once. The Output's body is still to come."""
        return self._batch.submit(inputs)

    def handle(self, inputs: Input) -> Output | None:
        """Loads the model on the first call, which should be the empty warm-up call."""
        if not self.initialized:
            self.initialize(api.model_properties(inputs))
        if inputs.is_empty():
            return None
        return self.inference(inputs)


_service = Service()


def handle(inputs: Input) -> Output | None:
    return _service.handle(inputs)


def register_adapter(inputs: Input) -> None:
    """Loads a LoRA adapter, in place of any that has its name."""
    properties = inputs.get_properties()
    _latest_batch().add_adapter(properties["name"], properties["src"])


update_adapter = register_adapter


def unregister_adapter(inputs: Input) -> None:
    _latest_batch().remove_adapter(inputs.get_properties()["name"])


def _latest_batch() -> api.Batch:
    if Service._latest is None:
        raise api.StartupError(
            "The built-in handler has no model yet. Pass the warm-up call on to it."
        )
    return Service._latest._batch
