"""Packs a model folder as the model.tar.gz that SageMaker unpacks into /opt/ml/model."""

import logging
import os
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.locate import descend, holds_a_model, why_not_a_model
from rollserve.config import adapters
from rollserve.config.entry_point import find_script
from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.errors import ToolError, some
from rollserve.logs import progress
from rollserve.resources import format_bytes

logger = logging.getLogger(__name__)

_CHECKPOINT = re.compile(r"checkpoint-\d+")
# How code looks for whichever checkpoint there is: by a glob, a format, a prefix or a regex.
_ANY_CHECKPOINT = re.compile(r"""checkpoint(\*|-[*{%"'\\(\[?])|get_last_checkpoint""")
# What transformers' Trainer and Accelerate save in order to resume.
_RESUME_STATE = re.compile(
    r"(optimizer|scheduler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)|optimizer_\d+"
)
# DeepSpeed's and FSDP's state, which has a copy of the weights, and may have the only one.
_SHARDED_WEIGHTS = re.compile(r"global_step\d+|pytorch_model_fsdp(_\d+)?(\.bin)?")
_WEIGHTS = re.compile(r".*\.(safetensors|gguf)|(pytorch|adapter)_model(-\d+-of-\d+)?\.bin")
# Code and configs, but not those of the model's own, of its trainer, or DeepSpeed's script.
_MAY_NAME_A_FILE = re.compile(
    r"(?!(config|tokenizer|vocab|trainer_state)\.json|zero_to_fp32).*\.(py|json|ya?ml|toml)"
)
_MAX_CONFIG_CHARACTERS = 1 << 20


def package(folder: Path, archive: Path, environment: Mapping[str, str] | None = None) -> None:
    """Checks a model folder and writes it to `archive`, without what only a trainer needs.

    Links are replaced by their targets, since the Hub's cache is made of links. `environment` is
    the container's, by default this process's: any checkpoint that its settings name is kept.
    """
    if not folder.is_dir():
        raise ToolError(f"{folder} is not a folder. Give the one with the model's files.")
    if not archive.name.endswith((".tar.gz", ".tgz")):
        raise ToolError(f"{archive} would be a gzipped tar. End its name in .tar.gz.")
    if (inner := descend(folder)) != folder:
        folder = inner
        logger.info("Packing only %s, which holds the model", folder)
    model_id = check_folder(folder).model_id
    files = [path for path in _files(folder, ()) if path.resolve() != archive.resolve()]
    files = _without_archives(folder, files, model_id)
    files = _without_trainers_files(
        folder, files, os.environ if environment is None else environment
    )
    partial = archive.with_name(f".{archive.name}.partial")
    try:
        # Weights hardly compress, so a higher level would cost minutes for nothing.
        with tarfile.open(partial, "w:gz", compresslevel=1, dereference=True) as tar:
            for path in progress(files, "Packing"):
                tar.add(path, str(path.relative_to(folder)), filter=_reset_permissions)
        partial.replace(archive)
    except OSError as error:
        raise ToolError(f"Cannot pack {folder} into {archive}: {error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    logger.info("Packed %d files in %s", len(files), format_bytes(archive.stat().st_size))


def check_folder(folder: Path) -> Settings:
    """Validates a model folder and returns its settings, so a mistake shows before deploying."""
    if not holds_a_model(folder):
        raise ToolError(why_not_a_model(folder))
    configuration = Configuration.gather(folder, {})
    settings = configuration.settings()
    configuration.log_warnings()
    if script := find_script(folder, settings):
        logger.info("%s will serve it", script.relative_to(folder))
    model_id = settings.model_id or ""
    if model_id.startswith(("/", "~", "..")) and not model_id.startswith("/opt/"):
        logger.warning(
            "option.model_id=%s is outside the folder, so the container will lack it.", model_id
        )
    return settings


def _files(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        raise ToolError(f"{folder} is a link to a folder that holds it. Remove it.")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":  # .git, and secrets in .env
            logger.info("Leaving out %s", path)
        elif path.is_dir():
            yield from _files(path, (*ancestors, folder.resolve()))
        elif path.is_file():
            yield path
        else:
            raise ToolError(f"{path} is a broken link, or not a file. Mend it or remove it.")


def _without_archives(folder: Path, files: list[Path], model_id: str | None) -> list[Path]:
    """Returns the files but for the archives of earlier runs: neither the model nor a package."""
    requirements = folder / "requirements.txt"
    listed = requirements.read_text(errors="replace") if requirements in files else ""
    references = f"{model_id}\n{listed}"
    archives = [path for path in files if path.parent == folder and is_archive(path.name)]
    unneeded = [path for path in archives if not _is_named(path, references)]
    for path in unneeded:
        logger.info("Leaving out %s", path)
    return [path for path in files if path not in unneeded]


def _is_named(path: Path, references: str) -> bool:
    return re.search(rf"(?<![\w-]){re.escape(path.name)}(?![\w-])", references) is not None


def _without_trainers_files(
    folder: Path, files: list[Path], environment: Mapping[str, str]
) -> list[Path]:
    """Returns the files but for checkpoints and training state, and logs what that saves."""
    names = [path.relative_to(folder) for path in files]
    unneeded = _trainers_paths(names, _references(folder, names, environment))
    kept, saved = [], 0
    for path, name in zip(files, names, strict=True):
        if unneeded.isdisjoint((name, *name.parents)):
            kept.append(path)
        else:
            saved += path.stat().st_size
    if outermost := [name for name in unneeded if unneeded.isdisjoint(name.parents)]:
        listed = some([f"{name}/" if (folder / name).is_dir() else str(name) for name in outermost])
        logger.info(
            "Leaving out a trainer's checkpoints and state, which saves %s: %s",
            format_bytes(saved),
            listed,
        )
    return kept


def _references(folder: Path, names: Collection[Path], environment: Mapping[str, str]) -> str:
    """Returns all the text that could name a file to serve: settings, and code that may run."""
    texts = [*Configuration.gather(folder, environment).values().values(), *environment.values()]
    for name in names:
        if _MAY_NAME_A_FILE.fullmatch(name.name) and not _checkpoint_of(name):
            with (folder / name).open(errors="replace") as file:
                texts.append(file.read(_MAX_CONFIG_CHARACTERS))
    return "\n".join(texts)


def _trainers_paths(names: Collection[Path], references: str) -> set[Path]:
    """Returns the files and folders that nothing refers to, and that hold no only copy."""
    weights = [name for name in names if _WEIGHTS.fullmatch(name.name)]
    checkpoints = set(filter(None, map(_checkpoint_of, names)))
    unnamed = {path for path in checkpoints if not _is_named(path, references)}
    models = [name for name in weights if _checkpoint_of(name) not in unnamed]
    unneeded = set()
    for checkpoint in sorted(unnamed):
        if _ANY_CHECKPOINT.search(references):
            logger.info("Keeping %s/, since the folder's code looks for checkpoints", checkpoint)
        elif _is_superseded(checkpoint, weights, models, references):
            unneeded.add(checkpoint)
        else:
            logger.info("Keeping %s/, since no final model replaces it", checkpoint)
    with_weights = {name.parent for name in weights}
    for path in {path for name in names for path in (name, *name.parents)}:
        is_copy = _SHARDED_WEIGHTS.fullmatch(path.name) and path.parent in with_weights
        if (is_copy or _RESUME_STATE.fullmatch(path.name)) and not _is_named(path, references):
            unneeded.add(path)
    return unneeded


def _checkpoint_of(name: Path) -> Path | None:
    """Returns the checkpoint folder that a file is in. Each folder in adapters/ is an adapter."""
    found = (path for path in reversed(name.parents) if _CHECKPOINT.fullmatch(path.name))
    return next((path for path in found if path.parent != Path(adapters.FOLDER)), None)


def _is_superseded(
    checkpoint: Path, weights: Collection[Path], models: Collection[Path], references: str
) -> bool:
    """Whether the run's result is among the `models`.

    A base model does not replace the checkpoint of an adapter. Nor does a model elsewhere replace
    one whose folder is named, as a handler may look in that.
    """
    kinds = {name.name.startswith("adapter_") for name in weights if checkpoint in name.parents}
    is_looked_in = bool(checkpoint.parent.name) and _is_named(checkpoint.parent, references)
    return any(
        (not kinds or model.name.startswith("adapter_") in kinds)
        and (model.parent == checkpoint.parent or (bool(kinds) and not is_looked_in))
        for model in models
    )


def _reset_permissions(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Removes a file's owner, and makes it readable by whichever user runs the container."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
