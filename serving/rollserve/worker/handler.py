"""Finds the function that serves a model folder, warms it up, and calls it."""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rollserve import wire
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.messages import Input, Output

logger = logging.getLogger(__name__)

_BUILT_IN = "rollserve.model"
# LMI has a built-in handler for each of its backends. Ours picks the backend itself.
_LMI_BUILT_INS = frozenset(
    f"djl_python.{name}"
    for name in (
        "huggingface",
        "deepspeed",
        "fastertransformer",
        "tensorrt_llm",
        "lmi_vllm.vllm_async_service",
    )
)


@dataclass(frozen=True)
class Handler:
    function: Callable[[Input], Any]
    placement: dict[str, str]  # the properties that every call carries

    @classmethod
    def load(cls, model_dir: Path, properties: dict[str, str]) -> "Handler":
        os.chdir(model_dir)
        sys.path.insert(0, str(model_dir))
        placement = {"model_dir": str(model_dir), "device_id": "0" if _has_gpu() else "-1"}
        if "tensor_parallel_degree" in properties:
            placement["tensor_parallel_degree"] = "1"
        handler = cls(_find_function(model_dir, Settings.parse(properties)), placement)

        warm_up = handler._input({"engine": "Python", **properties})
        output = handler.function(warm_up)
        if isinstance(output, Output) and output.code >= 300:
            reason = output.read().decode(errors="replace") or output.message
            raise StartupError(
                f"The handler answered its warm-up call with {output.code}: {reason}"
            )
        return handler

    def __call__(self, call: wire.Call) -> Output:
        inputs = self._input(call.properties)
        for key, value in call.content:
            inputs.content.add(key, bytearray(value))
        output = self.function(inputs)
        if output is None:
            return Output(204, "No content")
        if not isinstance(output, Output):
            raise TypeError(
                f"the handler must return an Output or None, not {type(output).__name__}"
            )
        return output

    def _input(self, properties: dict[str, str]) -> Input:
        inputs = Input()
        inputs.function_name = getattr(self.function, "__name__", None)
        inputs.properties = {**properties, **self.placement}
        return inputs


def _find_function(model_dir: Path, settings: Settings) -> Callable[[Input], Any]:
    entry_point = settings.entry_point
    if entry_point is None:
        entry_point = "model.py" if (model_dir / "model.py").is_file() else _BUILT_IN
    module = _import(model_dir, _BUILT_IN if entry_point in _LMI_BUILT_INS else entry_point)
    if not hasattr(module, settings.handler) and settings.handler == "handle":
        logger.warning("%s defines no handle(), so the built-in one serves", entry_point)
        module = importlib.import_module(_BUILT_IN)
    function: Callable[[Input], Any] | None = getattr(module, settings.handler, None)
    if function is None or not callable(function):
        raise StartupError(f"{entry_point} has no function {settings.handler!r} (option.handler).")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise StartupError(f"{settings.handler} in {entry_point} is async. Make it a plain def.")
    logger.info("Handler: %s() in %s", settings.handler, module.__file__)
    return function


def _import(model_dir: Path, entry_point: str) -> ModuleType:
    missing = StartupError(
        f"option.entryPoint={entry_point!r} is neither a .py file in {model_dir} nor a module."
    )
    if not entry_point.endswith(".py"):
        try:
            return importlib.import_module(entry_point)
        except ModuleNotFoundError as error:
            if f"{entry_point}.".startswith(f"{error.name}."):
                raise missing from None
            raise
    path = model_dir / entry_point
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise missing
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)  # pickle and dataclasses look a module up by name
    spec.loader.exec_module(module)
    return module


def _has_gpu() -> bool:
    """Asked of the driver, to spare handlers that do not use torch the seconds of importing it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
