"""Finds and imports the code that serves a model folder."""

import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from rollserve.config import hosting_standards
from rollserve.config.entry_point import (
    ASYNC_SERVICE,
    BUILT_IN,
    LMI_BUILT_INS,
    SCRIPT_FUNCTIONS,
    find_script,
    is_for_lmi,
    script_in,
)
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.messages import formatters
from rollserve.worker.toolkit import imports

logger = logging.getLogger(__name__)


class Code(NamedTuple):
    """An imported module that serves requests, and how it is to be called."""

    module: ModuleType
    # "handler" has DJL's `handle`. "first try" has one too, and when that returns None the
    # built-in handler answers. "script" has a toolkit's `model_fn` and the rest.
    kind: Literal["handler", "first try", "script"]


def enter(model_dir: Path) -> None:
    """Makes the model folder the working directory, and the first place for imports."""
    os.chdir(model_dir)
    sys.path.insert(0, str(model_dir))


def find_code(model_dir: Path, settings: Settings) -> Code:
    """Imports what serves: a toolkit script, the entry point, model.py or the built-in handler."""
    if script := find_script(model_dir, settings):
        with imports.offered():
            return Code(import_entry_point(model_dir, str(script)), "script")
    if skipped := script_in(model_dir):
        logger.warning("%s is not run, as another handler comes first.", skipped)
    own = model_dir / "model.py"
    entry_point = settings.entry_point or (own.name if own.is_file() else BUILT_IN)
    if entry_point in LMI_BUILT_INS:
        code = _beside_a_built_in(model_dir, entry_point) if own.is_file() else None
        if code:
            return code
        entry_point = BUILT_IN
    elif model_dir / entry_point != own and is_for_lmi(own):
        _import_for_formatters(model_dir, own.name)  # as LMI does, whatever the entry point
    with imports.offered():  # it may turn out to be a toolkit script
        module = _import_for_formatters(model_dir, entry_point)
    if not hasattr(module, settings.handler) and settings.handler == "handle":
        _refuse_skipped_code(module)
        if not formatters.decorated and _script_functions(module):
            return Code(module, "script")
        script = script_in(model_dir)
        if script and not (formatters.decorated or settings.entry_point):
            raise StartupError(
                f"model.py has neither a handle() nor formatters, and keeps {script} from running. "
                f"Remove it, or set option.entryPoint={script.relative_to(model_dir)}."
            )
        logger.info("%s defines no handle(), so the built-in one serves", entry_point)
        module = importlib.import_module(BUILT_IN)
    if not callable(getattr(module, settings.handler, None)):
        raise StartupError(f"{entry_point} has no function {settings.handler!r} (option.handler).")
    logger.info("Handler: %s() in %s", settings.handler, module.__file__)
    return Code(module, "handler")


def _beside_a_built_in(model_dir: Path, entry_point: str) -> Code | None:
    """Imports model.py when the entry point is one of LMI's built-in handlers.

    All of those take their formatters from it. One also calls its `handle`, which is then returned.
    """
    try:
        module = _import_for_formatters(model_dir, "model.py")
    except ImportError as error:
        raise StartupError(
            f"{entry_point} looks in model.py for your code, and that fails: {error}. "
            f"Mend it; or, if it is no handler, set option.entryPoint={BUILT_IN}."
        ) from error
    if entry_point == ASYNC_SERVICE and callable(getattr(module, "handle", None)):
        logger.info("Handler: handle() in %s, and then the built-in one", module.__file__)
        return Code(module, "first try")
    _refuse_skipped_code(module)
    names = _script_functions(module)
    if names and not formatters.decorated:
        raise StartupError(
            f"model.py defines {', '.join(names)}, which {entry_point} would not call. "
            f"To run them, unset option.entryPoint. To do without, set it to {BUILT_IN}."
        )
    return None


def _refuse_skipped_code(module: ModuleType) -> None:
    """Raises if a module has set up handlers that the built-in one would answer in place of."""
    if hosting_standards.PACKAGE in sys.modules:
        name = Path(module.__file__ or "").name
        raise StartupError(
            f"{name} imports code for AWS's vLLM container. To run that, set "
            f"{hosting_standards.FILE_NAME}={name}, and no option.entryPoint."
        )
    if formatters.model_handlers:
        logger.warning(
            "As in LMI, @init_handler and @prediction_handler are called only with "
            "option.entryPoint=djl_python.sklearn_handler or djl_python.xgboost_handler."
        )


def _script_functions(module: ModuleType) -> list[str]:
    return [name for name in SCRIPT_FUNCTIONS if callable(getattr(module, name, None))]


def _import_for_formatters(model_dir: Path, entry_point: str) -> ModuleType:
    """Imports a module, and makes its formatters the ones in use."""
    module = import_entry_point(model_dir, entry_point)
    chosen = formatters.found_in(module).over(formatters.decorated)
    formatters.decorated.input, formatters.decorated.output = chosen.input, chosen.output
    return module


def import_entry_point(model_dir: Path, entry_point: str) -> ModuleType:
    """Imports a `.py` file in the model folder, or a module by its name."""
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
    place = path.parent if path.name == "__init__.py" else path
    spec = importlib.util.spec_from_file_location(place.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise missing
    sys.path.insert(0, str(place.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(place.stem, module)  # pickle and dataclasses look a module up by name
    spec.loader.exec_module(module)
    return module
