"""Finds the code that serves a model folder."""

import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from types import ModuleType

from rollserve.config.entry_point import BUILT_IN, LMI_BUILT_INS
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.messages import formatters

logger = logging.getLogger(__name__)


def enter(model_dir: Path) -> None:
    os.chdir(model_dir)
    sys.path.insert(0, str(model_dir))


def find_module(model_dir: Path, settings: Settings) -> ModuleType:
    """The one with DJL's `handle`."""
    own = model_dir / "model.py"
    entry_point = settings.entry_point or (own.name if own.is_file() else BUILT_IN)
    if entry_point in LMI_BUILT_INS:
        entry_point = BUILT_IN
        if own.is_file() and b"put_formatter" in own.read_bytes():
            import_entry_point(model_dir, own.name)  # for its decorators to run
    module = import_entry_point(model_dir, entry_point)
    if not hasattr(module, settings.handler) and settings.handler == "handle":
        formats = formatters.decorated.input or formatters.decorated.output
        level = logging.INFO if formats else logging.WARNING
        logger.log(level, "%s defines no handle(), so the built-in one serves", entry_point)
        module = importlib.import_module(BUILT_IN)
    if not callable(getattr(module, settings.handler, None)):
        raise StartupError(f"{entry_point} has no function {settings.handler!r} (option.handler).")
    logger.info("Handler: %s() in %s", settings.handler, module.__file__)
    return module


def import_entry_point(model_dir: Path, entry_point: str) -> ModuleType:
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
