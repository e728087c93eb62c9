"""Tells whether a deployment has code for AWS's model hosting container standards.

That is the code which AWS's vLLM container runs. Its script is model.py too, like LMI's handler.
"""

from collections.abc import Mapping
from pathlib import Path

from rollserve.config import SAGEMAKER_MODEL_DIR, vllm_container
from rollserve.config.entry_point import SCRIPT_FUNCTIONS, is_for_lmi, names_in

PACKAGE = "model_hosting_container_standards"
FOLDER, FILE_NAME = "SAGEMAKER_MODEL_PATH", "CUSTOM_SCRIPT_FILENAME"
PING_HANDLER, INVOCATION_HANDLER = (f"CUSTOM_FASTAPI_{n}_HANDLER" for n in ("PING", "INVOCATION"))
# Each names a function.
VARIABLES = (
    PING_HANDLER,
    INVOCATION_HANDLER,
    "CUSTOM_FASTAPI_MIDDLEWARE_THROTTLE",
    "CUSTOM_FASTAPI_MIDDLEWARE_PRE_POST_PROCESS",
    "CUSTOM_PRE_PROCESS",
    "CUSTOM_POST_PROCESS",
)
_MARKS = (PACKAGE, "custom_sagemaker_invocation_handler", "custom_sagemaker_ping_handler")


def folder_of(model_dir: Path, environ: Mapping[str, str]) -> Path:
    """Returns the folder of the code. A path under SageMaker's model folder is under ours."""
    folder = Path(environ.get(FOLDER, ""))
    if folder.is_relative_to(SAGEMAKER_MODEL_DIR):
        folder = folder.relative_to(SAGEMAKER_MODEL_DIR)
    return model_dir / folder


def script_of(model_dir: Path, environ: Mapping[str, str]) -> Path:
    return folder_of(model_dir, environ) / (environ.get(FILE_NAME) or "model.py")


def files_of(model_dir: Path, environ: Mapping[str, str]) -> list[Path]:
    """Returns the script, and the files that the variables name."""
    modules = [environ.get(name, "").partition(":")[0].removesuffix(".py") for name in VARIABLES]
    modules.append(environ.get(vllm_container.MIDDLEWARE, "").rpartition(".")[0])
    folder = folder_of(model_dir, environ)
    named = (folder / f"{module.replace('.', '/')}.py" for module in modules if module)
    return [path for path in {script_of(model_dir, environ), *named} if path.is_file()]


def skips_lmis_code(model_dir: Path) -> bool:
    """Whether model.py has a handler or formatters for LMI, and nothing for the standards."""
    path = model_dir / "model.py"
    return is_for_lmi(path) and not _is_written_for_them(path)


def has_misplaced_script(model_dir: Path, environ: Mapping[str, str]) -> bool:
    """Whether the script is where that container's guide shows it, and its code never looks."""
    path = model_dir / "code/model.py"
    return _is_written_for_them(path) and script_of(model_dir, environ) != path


def _is_written_for_them(path: Path) -> bool:
    return not names_in(path).isdisjoint(_MARKS)


def mark_of(model_dir: Path | None, environ: Mapping[str, str]) -> str | None:
    """Returns the variable or the file which shows that there may be such code, if there is one."""
    if variable := next(
        filter(environ.get, (*VARIABLES, FILE_NAME, vllm_container.MIDDLEWARE)), None
    ):
        return variable
    if model_dir is None or not (script := script_of(model_dir, environ)).is_file():
        return None
    is_that_container = bool(vllm_container.variables(environ))
    if _is_written_for_them(script):  # a file may be written for both containers
        return script.name if is_that_container or "handle" not in names_in(script) else None
    # It may register its handlers through a module that it imports.
    is_anothers = is_for_lmi(script) or not names_in(script).isdisjoint(SCRIPT_FUNCTIONS)
    return script.name if is_that_container and not is_anothers else None
