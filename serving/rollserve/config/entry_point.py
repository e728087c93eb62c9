"""Tells which code a deployment runs. The front must not run it, so this parses the source."""

import ast
import os
from pathlib import Path

from rollserve.config.settings import Settings
from rollserve.config.torchserve import MANIFEST
from rollserve.errors import StartupError

BUILT_IN = "rollserve.model"
# The entry point that gives the `handle` in model.py the first try at each request.
ASYNC_SERVICE = "djl_python.lmi_vllm.vllm_async_service"
# LMI has a built-in handler for each of its backends. Ours picks the backend itself.
LMI_BUILT_INS = frozenset(
    [
        "djl_python.huggingface",
        "djl_python.deepspeed",
        "djl_python.fastertransformer",
        "djl_python.tensorrt_llm",
        ASYNC_SERVICE,
    ]
)

# The path and the functions of a script for the inference toolkits in AWS's Hugging Face and
# PyTorch images.
SCRIPT = "code/inference.py"
SCRIPT_FUNCTIONS = ("model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn")
_PROGRAM = "SAGEMAKER_PROGRAM"


def has_own_code(model_dir: Path | None, settings: Settings) -> bool:
    """Whether a user's handler or script will run, and not only the built-in handler."""
    if settings.entry_point:
        return settings.entry_point not in (BUILT_IN, *LMI_BUILT_INS)
    return model_dir is not None and (
        (model_dir / "model.py").is_file() or find_script(model_dir, settings) is not None
    )


def find_script(model_dir: Path, settings: Settings) -> Path | None:
    """Returns the toolkit script that is to serve. A handler for LMI or TorchServe comes first."""
    script, own = script_in(model_dir), model_dir / "model.py"
    if settings.entry_point:
        path = model_dir / settings.entry_point
        return script if script == path and not is_for_lmi(path, settings.handler) else None
    if (model_dir / MANIFEST).exists():
        return None
    if script is None:
        # SageMaker's SDK gives the usual name to containers that have no script, too.
        if _module_name() != "inference" and not (own.exists() or _named_file(model_dir)):
            raise StartupError(
                f"{_PROGRAM}={os.environ[_PROGRAM]} is not in {model_dir / 'code'}. "
                "Put it there, or unset the variable."
            )
        return None
    if not is_for_lmi(own, settings.handler):
        return script
    if os.getenv(_PROGRAM):
        name = script.relative_to(model_dir)
        raise StartupError(
            f"model.py is a handler, and {_PROGRAM} names another, {name}. "
            f"Choose by setting option.entryPoint to model.py or to {name}."
        )
    return None


def script_in(folder: Path) -> Path | None:
    """Returns the module that the toolkits would run, unless that file is written for LMI."""
    path = _named_file(folder)
    if path is None:
        return None
    has_functions = not names_in(path).isdisjoint(SCRIPT_FUNCTIONS)
    if is_for_lmi(path) and (path.name == "model.py" or not has_functions):
        return None
    # Beside the weights, an inference.py is more often a demonstration.
    return path if has_functions or path != folder / "inference.py" else None


def is_for_lmi(path: Path, handler: str = "handle") -> bool:
    """Whether a file may hold a handler or formatters. A model.py may just define a network."""
    return not names_in(path).isdisjoint((handler, "djl_python", "rollserve"))


def names_in(path: Path) -> set[str]:
    """Returns the names that a file defines at its top level, and the packages that it imports."""
    names: set[str] = set()

    def visit(node: ast.AST, is_top: bool) -> None:
        match node:
            case ast.Import(names=aliases):
                names.update(alias.name.partition(".")[0] for alias in aliases)
            case ast.ImportFrom(module=source, names=aliases):
                names.add((source or "").partition(".")[0])
                names.update(alias.asname or alias.name for alias in aliases if is_top)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if is_top:
                names.add(node.name)
                is_top = False
            case ast.Name(id=name, ctx=ast.Store()) if is_top:
                names.add(name)
        for child in ast.iter_child_nodes(node):
            visit(child, is_top)

    visit(parse(path), is_top=True)
    return names


def parse(path: Path) -> ast.Module:
    """Returns a file's syntax tree, which is empty if the file is missing or wrong."""
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # which importing it will report, if it comes to it
        return ast.Module([], [])


def _module_name() -> str:
    return (os.getenv(_PROGRAM) or "inference").removesuffix(".py")


def _named_file(folder: Path) -> Path | None:
    """Returns the file of the module that SAGEMAKER_PROGRAM names, or else of `inference`."""
    stem = _module_name().replace(".", "/")
    files = (f"{stem}/__init__.py", f"{stem}.py")
    candidates = (parent / file for parent in (folder / "code", folder) for file in files)
    return next(filter(os.path.isfile, candidates), None)  # Path.is_file may raise
