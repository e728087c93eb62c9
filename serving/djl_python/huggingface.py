"""LMI's default handler: rollserve's built-in one, with the attributes that LMI's has."""

import inspect
import json
import logging
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import transformers

from djl_python.encode_decode import decode
from rollserve import framing
from rollserve.api import DynamicBatch, RollingBatch
from rollserve.api_formats import request_error
from rollserve.backends.detach import detach_from_files
from rollserve.call_context import holding_handler_lock
from rollserve.errors import RequestError
from rollserve.messages import Input, Output, PairList
from rollserve.messages.batches import join_outputs
from rollserve.messages.input import ROUTE
from rollserve.model import Service, register_adapter, unregister_adapter, update_adapter
from rollserve.protocols.formatting import (
    UNFORMATTED_ROUTES,
    configs_of,
    keeping_adapters,
    original_body,
)
from rollserve.protocols.identity import identity_in
from rollserve.protocols.lines import answer_lines, is_lines

__all__ = [
    "HuggingFaceService",
    "handle",
    "register_adapter",
    "unregister_adapter",
    "update_adapter",
]

logger = logging.getLogger(__name__)


class HuggingFaceService(Service):
    """The built-in handler as LMI's class, whose `parse_input` a user may replace."""

    hf_configs: Any = None
    rolling_batch: Any = None
    _pipeline: Any = None
    _batch: RollingBatch | DynamicBatch

    def initialize(self, properties: Mapping[str, Any]) -> None:
        super().initialize(properties)
        self.hf_configs = configs_of(self._batch.settings)
        if isinstance(self._batch, DynamicBatch):
            self._pipeline = self._batch.task.pipeline
        elif self._batch.settings.profile != "dynamic":
            self.rolling_batch = SimpleNamespace(get_tokenizer=lambda: self.tokenizer)

    @property
    def hf_pipeline(self) -> Any:
        """transformers' pipeline for the model. As in LMI, it is None under a rolling batch."""
        may_load = self._pipeline is None and self.initialized and not self.rolling_batch
        if may_load and isinstance(self._batch, RollingBatch):
            self._pipeline = _load_pipeline(self._batch)
        return self._pipeline

    @hf_pipeline.setter
    def hf_pipeline(self, pipeline: Any) -> None:
        self._pipeline = pipeline

    @property
    def model(self) -> Any:
        """transformers' model, or whatever a user has assigned. None under a rolling batch."""
        if "model" in vars(self) or not self.initialized:
            return vars(self).get("model")
        if isinstance(self._batch, DynamicBatch):
            return self._batch.task.model
        return self.hf_pipeline.model if self.hf_pipeline else None

    @model.setter
    def model(self, model: Any) -> None:
        vars(self)["model"] = model

    @cached_property
    def model_config(self) -> Any:
        if isinstance(self._batch, DynamicBatch):
            return self._batch.task.model.config
        trusted = self._batch.settings.trust_remote_code
        return transformers.AutoConfig.from_pretrained(
            self._batch.running.deployed.base.folder, trust_remote_code=trusted
        )

    def parse_input(self, inputs: Input, *_: Any, **__: Any) -> tuple[Any, ...]:
        """Returns `(input_data, input_size, parameters, errors, batch)`, as LMI's does.

        It is here for a replacement to call. Unless it is replaced, the protocols parse requests.
        """
        texts, sizes, parameters, errors, batch = [], [], [], {}, inputs.get_batches()
        for index, request in enumerate(batch):
            try:
                body = decode(request, request.get_property("Content-Type"))
                given = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
                parameters.append(
                    {"stream": body.get("stream", False), **body.get("parameters", {})}
                )
            except (KeyError, TypeError, ValueError) as error:
                given, errors[index] = [], f"{type(error).__name__}: {error}"
            texts += given
            sizes.append(len(given))
        return texts, sizes, parameters, errors, batch

    def inference(self, inputs: Input) -> Output:
        if getattr(self.parse_input, "__func__", None) is HuggingFaceService.parse_input:
            return super().inference(inputs)
        outputs = list(map(self._infer, inputs.get_batches()))
        return outputs[0] if len(outputs) == 1 else join_outputs(outputs)

    def _infer(self, request: Input) -> Output:
        """Answers one request, through a replaced `parse_input` if that applies to its route."""
        route = request.get_property(ROUTE) or "/invocations"
        if route in UNFORMATTED_ROUTES or route not in getattr(self.parse_input, "routes", [route]):
            return super().inference(request)
        if is_lines(request):
            settings = self._batch.settings
            return answer_lines(
                request, self._infer_parsed, settings, settings.max_rolling_batch_size
            )
        return self._infer_parsed(request)

    @holding_handler_lock()
    def _infer_parsed(self, request: Input) -> Output:
        """Calls the replaced `parse_input`, and answers the body that it stands for.

        The replacement sees one request at a time, so that its lists cannot get misaligned.
        """
        if len(inspect.signature(self.parse_input).parameters) >= 3:  # as in LMI 0.28
            parsed = list(self.parse_input(request, self.tokenizer, None))
        else:
            parsed = list(self.parse_input(request))
        adapters = parsed.pop(2) if len(parsed) == 6 else None  # as in LMI 0.24
        texts, _, parameters, errors, _ = parsed
        if errors:
            code, record = request_error(
                self._batch.settings.profile, RequestError(*errors.values())
            )
            return Output(code).add(json.dumps(record)).add_property("Content-Type", framing.JSON)
        if not isinstance(parameters, dict):  # a list, with one for each request
            parameters = next(iter(parameters), {})
        parameters = dict(parameters)
        body = {
            "inputs": texts[0] if len(texts) == 1 else texts,
            "parameters": parameters,
            "stream": parameters.pop("stream", None),
        }
        if any(adapters or ()):
            body["adapters"] = adapters
        loaded = self._batch.responder.adapters if isinstance(self._batch, RollingBatch) else {}
        body = identity_in(original_body(request)) | keeping_adapters(body, request, loaded)
        plain = Input()
        plain.properties = request.properties | {"Content-Type": framing.JSON}
        if plain.properties.get(ROUTE, "").startswith("/v1/"):  # whose schemas have no `inputs`
            plain.properties[ROUTE] = "/invocations"
        plain.content = PairList(["data"], [json.dumps(body).encode()])
        plain.content.add_all(request.content)  # for its query; the first `data` is the body
        return super().inference(plain)


def _load_pipeline(batch: RollingBatch) -> Any:
    logger.warning("Loading a second copy of the model, for the handler's own use")
    running = batch.running
    task = "text2text-generation" if running.model_info.encoder_decoder else "text-generation"
    pipeline = transformers.pipeline(
        task, str(running.deployed.whole.folder), trust_remote_code=batch.settings.trust_remote_code
    )
    detach_from_files(pipeline.model)
    return pipeline


_service = HuggingFaceService()


def handle(inputs: Input) -> Output | None:
    return _service.handle(inputs)
