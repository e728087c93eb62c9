"""Starts vLLM's engine core, which has processes of its own, and exchanges messages with it.

This leaves out vLLM's `LLMEngine`, whose work for each token would repeat ours.
"""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from queue import Empty
from typing import Any
from uuid import uuid4

import msgspec
from vllm import EngineArgs
from vllm.renderers import renderer_from_config
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.executor import Executor

from rollserve.backends.vllm import masks, processors
from rollserve.backends.vllm.environment import scratch
from rollserve.engine.grammar import Vocabulary
from rollserve.engine.types import Request
from rollserve.errors import RequestError, UnsupportedModelError
from rollserve.images.decode import decode_image

_SECONDS_BETWEEN_CHECKS = 0.25


def configure(arguments: Mapping[str, Any]) -> Any:
    """Returns vLLM's whole config, with the defaults that `vllm serve` has for this device."""
    try:
        config = EngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except ValueError as error:
        if "Model architecture" in str(error):  # and then a list of the hundreds that it has
            raise UnsupportedModelError("it does not have this architecture") from None
        raise
    scheduling = config.scheduler_config
    if scheduling.enable_chunked_prefill and "long_prefill_token_threshold" not in arguments:
        # Or one long prompt would take every step whole, until it had been read.
        scheduling.long_prefill_token_threshold = scheduling.max_num_batched_tokens * 7 // 8
    return config


class Core:
    """A running engine core. One thread may call `next_step`, and one other all the rest."""

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        self.config = config
        path = scratch.path / f"vocabulary-{uuid4().hex}"
        path.write_bytes(msgspec.msgpack.encode(vocabulary))
        scheduling, model = config.scheduler_config, config.model_config
        scheduling.scheduler_cls = partial(masks.scheduler, scheduling.get_scheduler_cls(), path)
        processor = processors.for_config(config)
        self.has_processor = processor is not None
        self.draws_seeded = processor is processors.FirstRunnerProcessor  # and not vLLM's sampler
        if processor:
            model.logits_processors = [*(model.logits_processors or ()), processor]

        if config.speculative_config:  # it would blame a draft's NaN on other requests
            os.environ["VLLM_COMPUTE_NANS_IN_LOGITS"] = "0"
        renderer = self._renderer = renderer_from_config(config)
        self._inputs = InputProcessor(config, renderer)
        self.client = EngineCoreClient.make_client(
            multiprocess_mode=True,
            asyncio_mode=False,
            vllm_config=config,
            executor_class=Executor.get_class(config),
            log_stats=True,
            renderer=renderer,
        )

    def process_images(self, request: Request) -> dict[str, Any]:
        """Returns vLLM's prompt, with pixels from its own processor. Any one thread may call it."""
        assert request.images
        pictures = [decode_image(image.data) for image in request.images.images]
        prompt = {"prompt_token_ids": list(request.images.unexpanded)}
        try:
            with_pictures = prompt | {"multi_modal_data": {"image": pictures}}
            return dict(self._renderer.process_for_engine(with_pictures, time.time()))
        except ValueError as error:
            raise RequestError(f"vLLM refuses its images: {error}") from None

    def make_request(self, name: str, prompt: Mapping[str, Any], params: Any, **fields: Any) -> Any:
        """Returns a request for the core. Raises whatever vLLM has against it."""
        request = self._inputs.process_inputs(name, prompt, params, ("generate",), **fields)
        request.external_req_id = name
        return request

    def next_step(self, is_wanted: Callable[[], bool]) -> Any:
        """Waits for a step's outputs, or returns None once they are not wanted.

        Raises if the core has died. Its own `get_output` would wait for ever after a SIGKILL.
        """
        while is_wanted():
            try:
                outputs = self.client.outputs_queue.get(timeout=_SECONDS_BETWEEN_CHECKS)
            except Empty:
                outputs = None
            if isinstance(outputs, Exception) or self.client.resources.engine_dead:
                if is_wanted():
                    raise RuntimeError("vLLM's engine core has died. Its own error is above.")
            elif outputs:
                return outputs
        return None
