"""The public building blocks of the built-in handler, for a copy of `model.py` to import.

The names in `__all__` keep working from release to release. So do `family`, `task` and `generates`
of a `Model`, and the members of `Batch`. Their other attributes are internal.
"""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rollserve import worker_state
from rollserve.backends.native.families import FAMILIES
from rollserve.backends.transformers.tasks import TransformersTask
from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.dispatch import start
from rollserve.errors import StartupError
from rollserve.loading.adapters import load_adapter_formatters
from rollserve.loading.model import Model, resolve_model
from rollserve.messages import Input, Output, formatters
from rollserve.messages.batches import join_outputs
from rollserve.protocols.base import ServedModel
from rollserve.protocols.respond import Responder
from rollserve.protocols.tasks import TaskResponder

__all__ = [
    "NATIVE_FAMILIES",
    "Batch",
    "Input",
    "Model",
    "Output",
    "StartupError",
    "find_model",
    "model_properties",
    "start_dynamic_batch",
    "start_native_rolling_batch",
    "start_scheduler_rolling_batch",
]

logger = logging.getLogger(__name__)

NATIVE_FAMILIES = frozenset(family.name for family in FAMILIES.values())


class Batch(Protocol):
    """A loaded model that answers requests, on every route, and batches them by itself."""

    tokenizer: Any  # transformers' own

    def submit(self, inputs: Input) -> Output:
        """Adds a request, or a batch of them. Returns an Output whose body is still to come."""

    def add_adapter(self, name: str, source: str) -> None:
        """Loads a LoRA adapter from a folder or the Hub, in place of any that has this name.

        Requests that are running keep the weights and the formatters that they began with.
        """

    def remove_adapter(self, name: str) -> None:
        """Unloads an adapter, if there is one of this name."""


def model_properties(inputs: Input) -> Mapping[str, Any]:
    """Returns the properties to load a model by: the warm-up call's, or else the deployment's.

    A request's own properties are its caller's headers, which must never choose the model.
    """
    if inputs.is_empty():
        return inputs.get_properties()
    logger.warning("Loading during a request. Pass the warm-up call on, to load before /ping.")
    if worker_state.properties:
        return worker_state.properties
    model_dir = inputs.get_property("model_dir") or "."
    return Configuration.gather(Path(model_dir), os.environ).values() | {"model_dir": model_dir}


def find_model(properties: Mapping[str, Any]) -> Model:
    """Fetches the model that the properties name, and reads what kind it is."""
    given = dict(properties)
    # A worker gives every handler LMI's default engine, which must not mark a deployment as LMI's.
    if given.get("engine") == "Python" and "engine" not in worker_state.properties:
        del given["engine"]
    settings = Settings.parse(given)
    start.prepare_process(settings)
    return resolve_model(Path(properties.get("model_dir", ".")), settings)


def start_native_rolling_batch(model: Model) -> Batch:
    """Serves a generating model by the native backend, or by a fallback if that fails its proof.

    Settings that name another backend, such as `option.rolling_batch=scheduler`, come first. So
    does vLLM on a GPU, where it is installed.
    """
    return RollingBatch(start.start_generation(model, prefer_native=True), model.settings)


def start_scheduler_rolling_batch(model: Model) -> Batch:
    """Serves a generating model by its class in transformers, or by the checkpoint's own code.

    vLLM comes first if the settings name it, or if it is installed and the family is not native.
    """
    return RollingBatch(start.start_generation(model, prefer_native=False), model.settings)


def start_dynamic_batch(model: Model) -> Batch:
    """Serves a model that does not generate, such as an embedder or a classifier."""
    return DynamicBatch(start.start_task(model), model.settings)


class RollingBatch:
    """The Batch of a generating model. Requests join and leave it at any step."""

    def __init__(self, running: start.RunningModel, settings: Settings) -> None:
        self.running = running
        self.settings = settings
        self.tokenizer = running.model_info.tokenizer.pretrained
        served = ServedModel(running.model_info, settings, {})
        self.responder = Responder(served, running.engine, formatters.decorated)
        worker_state.built_in_batch = "rolling"

    def submit(self, inputs: Input) -> Output:
        return _as_one(self.responder(inputs.get_batches()))

    def add_adapter(self, name: str, source: str) -> None:
        weights = start.load_adapter(self.running, source)
        self.responder.add_adapter(name, weights, load_adapter_formatters(source))

    def remove_adapter(self, name: str) -> None:
        self.responder.remove_adapter(name)


class DynamicBatch:
    """The Batch of a model that does not generate. Each pass takes the inputs that are waiting."""

    def __init__(self, task: TransformersTask, settings: Settings) -> None:
        if formatters.decorated:
            raise StartupError(
                f"Formatters are for generation, and this is a {task.task} model. "
                "Write a handle() that wraps djl_python.huggingface.handle."
            )
        self.task = task
        self.settings = settings
        self.tokenizer = task.tokenizer
        self._responder = TaskResponder(task, settings)
        worker_state.built_in_batch = "dynamic"

    def submit(self, inputs: Input) -> Output:
        return _as_one(self._responder(inputs.get_batches()))

    def add_adapter(self, name: str, source: str) -> None:
        raise StartupError(start.NO_ADAPTERS)

    def remove_adapter(self, name: str) -> None:
        pass


def _as_one(outputs: list[Output]) -> Output:
    return outputs[0] if len(outputs) == 1 else join_outputs(outputs)
