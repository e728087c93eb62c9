"""Resolves what `rollserve serve` was given: a model folder, a model on the Hub, or both."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from rollserve.artifacts.archive import is_archive, unpack
from rollserve.artifacts.gguf_files import gguf_models_in, is_gguf
from rollserve.artifacts.hub_scripts import fetch_script
from rollserve.artifacts.scratch import Scratch
from rollserve.config import SAGEMAKER_MODEL_DIR, hosting_standards
from rollserve.config.adapters import ADAPTER_CONFIG, stray_adapters
from rollserve.config.entry_point import SCRIPT, find_script, is_for_lmi, script_in
from rollserve.config.settings import Settings
from rollserve.config.sources import PROPERTIES_FILE, Configuration
from rollserve.config.torchserve import MANIFEST, ModelArchive
from rollserve.errors import StartupError

MARKS_OF_A_MODEL = (PROPERTIES_FILE, "model.py", "config.json", ADAPTER_CONFIG, MANIFEST)
_HANDLERS_FILES = (PROPERTIES_FILE, "model.py", MANIFEST)
# After a colon comes a GGUF file's quantisation.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*(:[\w.-]+)?)?")


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and not (is_archive(name) or _is_gguf_path(name))


def _is_gguf_path(name: str) -> bool:
    return is_gguf(name) and ":" not in name


def gguf_file(name: str, base: Path) -> Path | None:
    """Returns the path of a local GGUF file, if that is what the name is."""
    path = base / Path(name).expanduser()
    return path.absolute() if is_gguf(name) and path.is_file() else None


def is_s3(name: str) -> bool:
    return name.startswith("s3://")


@dataclass(frozen=True)
class Deployment:
    """A model's local folder and its settings: all that the front needs to start its workers."""

    model_dir: Path | None  # None when there is nothing but a Hub id
    configuration: Configuration
    settings: Settings
    scratch: Scratch
    script: Path | None = None  # for SageMaker's inference toolkits, if that is what serves

    @classmethod
    def locate(
        cls, target: str | None, environ: Mapping[str, str], flags: Mapping[str, str] = {}
    ) -> "Deployment":
        """Resolves a target, or the default places. It fetches from S3, and unpacks archives."""
        scratch, model_dir = Scratch(), None
        if target is None:
            if any(SAGEMAKER_MODEL_DIR.glob("[!.]*")):
                model_dir = _unwrap(SAGEMAKER_MODEL_DIR, scratch)
            elif holds_a_model(Path.cwd()):
                model_dir = Path.cwd()
        else:
            model_dir = stage(target, Path.cwd(), scratch)
            if file := gguf_file(target, Path.cwd()):
                flags = {**flags, "model_id": str(file)}
            elif model_dir is None:
                if not is_hub_id(target):
                    raise StartupError(
                        f"{target} does not exist, and is not a Hub id (owner/name)."
                    )
                flags = {**flags, "model_id": target}

        configuration = Configuration.gather(model_dir, environ, flags)
        settings = configuration.settings()
        has_folder = holds_a_model(model_dir) or (
            model_dir and (settings.entry_point or stray_adapters(model_dir))
        )
        model_id = settings.model_id
        if model_id and not has_folder:
            # With no folder of ours, the one that the id names may have properties and a handler.
            folder = stage(model_id, model_dir or Path.cwd(), scratch)
            model_dir = folder or model_dir
            configuration = Configuration.gather(model_dir, environ, flags)
            if folder and configuration.settings().model_id == model_id:
                configuration = configuration.replacing("model_id", str(folder))
            settings = configuration.settings()
        weights = settings.model_id or ""
        staged = None
        if is_s3(weights) or is_archive(weights):
            staged = stage(weights, model_dir or Path.cwd(), scratch)
        if staged:
            configuration = configuration.replacing("model_id", str(staged))  # as LMI shows it
            settings = configuration.settings()
        elif _may_have_a_script(weights, model_dir, configuration):
            model_dir = fetch_script(weights, settings) or model_dir

        if not (settings.model_id or settings.entry_point or holds_a_model(model_dir)):
            # Another container's variable may be what names the model.
            reasons = [why_not_a_model(model_dir or Path.cwd()), *configuration.unread]
            raise StartupError("\n".join(reasons))
        is_hosted = hosting_standards.mark_of(model_dir, environ)
        script = find_script(model_dir, settings) if model_dir and not is_hosted else None
        return cls(model_dir, configuration, settings, scratch, script)

    @cached_property
    def names(self) -> list[str]:
        """The names that `/predictions/{model}` accepts. LMI calls SageMaker's folder `model`."""
        given = (self.model_dir.name if self.model_dir else None, self.settings.model_id)
        spelt = (re.sub(r"\W", "_", name) for name in given if name)
        archived = self.archive.names if self.archive else ()
        names = ("model", self.settings.served_model_name, *archived, *given, *spelt)
        return [name for name in dict.fromkeys(names) if name]

    @property
    def requirements(self) -> Path | None:
        """The requirements file for pip to install, if there is one."""
        if self.model_dir is None:
            return None
        named = self.archive.model.get("requirementsFile") if self.archive else None
        files = [self.model_dir / (named or "requirements.txt")]
        if self.script:  # in place of one beside the weights, which is often the training job's
            files.insert(0, self.model_dir / "code/requirements.txt")
        return next(filter(Path.is_file, files), None)

    @cached_property
    def archive(self) -> ModelArchive | None:
        return ModelArchive.find(self.model_dir) if self.model_dir else None


def _may_have_a_script(model_id: str, model_dir: Path | None, configuration: Configuration) -> bool:
    """Whether the deployment looks written for Hugging Face's container, and for no other."""
    properties = configuration.properties
    return (
        is_hub_id(model_id)
        and ":" not in model_id
        and {"HF_MODEL_ID", "HF_TASK"} <= {entry.source for entry in properties.values()}
        and properties.keys().isdisjoint(("entryPoint", "engine", "rolling_batch", "async_mode"))
        and configuration.settings().profile != "tgi"
        and not (model_dir and any((model_dir / n).exists() for n in (model_id, *_HANDLERS_FILES)))
    )


def stage(source: str, base: Path, scratch: Scratch) -> Path | None:
    """Returns the local folder for a folder, an archive or an S3 URI, and None for other names."""
    if is_s3(source):
        from rollserve.artifacts.s3 import download  # boto3 takes a while to import

        return _unwrap(download(source), scratch)
    path = base / Path(source).expanduser()
    if path.is_dir():
        return _unwrap(path.resolve(), scratch)
    if path.is_file() and is_archive(source):
        return descend(_unpacked(path, scratch))
    if path.exists() and not is_gguf(source):
        raise StartupError(
            f"{source} is a file. Give the model's folder, a .tar.gz of it, or a .gguf file."
        )
    return None


def _unwrap(folder: Path, scratch: Scratch) -> Path:
    """Returns the model's folder, first unpacking a lone archive such as a training job leaves."""
    if not holds_a_model(folder) and not _models_in(folder):
        packed = [path for path in folder.glob("[!.]*") if is_archive(path.name) and path.is_file()]
        if len(packed) == 1:
            folder = _unpacked(packed[0], scratch)
    return descend(folder)


def descend(folder: Path) -> Path:
    """Returns the one subfolder that holds a model, if `folder` itself does not.

    An archive is often made of the model's folder, and not of its contents.
    """
    if holds_a_model(folder):
        return folder
    inner = _models_in(folder)
    if len(inner) != 1:
        return folder
    if (folder / "requirements.txt").exists() and not (inner[0] / "requirements.txt").exists():
        raise StartupError(
            f"The model is in {inner[0].name}/, so the requirements.txt beside that folder would "
            "not be installed. Move it inside."
        )
    return inner[0]


def _models_in(folder: Path) -> list[Path]:
    return sorted(d for d in folder.glob("[!.]*") if os.access(d, os.X_OK) and holds_a_model(d))


def _unpacked(archive: Path, scratch: Scratch) -> Path:
    folder = Path(mkdtemp(dir=scratch.path), "model")
    unpack(archive, folder)
    return folder


def holds_a_model(folder: Path | None) -> bool:
    """Whether a folder has weights, properties, a handler or a toolkit script at its top."""
    if folder is None:
        return False
    if any((folder / name).exists() for name in MARKS_OF_A_MODEL) or gguf_models_in(folder):
        return True
    if any(path.is_relative_to(folder) for path in hosting_standards.files_of(folder, os.environ)):
        return True
    code = folder / "code"  # which LMI's examples pack, and is then itself the model's folder
    return script_in(folder) is not None and not (
        (code / PROPERTIES_FILE).exists() or is_for_lmi(code / "model.py")
    )


def why_not_a_model(folder: Path) -> str:
    """Returns the error message for a folder that has nothing to serve."""
    several = _models_in(folder)
    if len(several) > 1:
        return f"{folder} holds several models: {', '.join(d.name for d in several)}. Give one."
    return (
        f"Nothing to serve in {folder}. Give a Hub id, or a folder with one of "
        f"{', '.join(MARKS_OF_A_MODEL)}, a .gguf file, {SCRIPT} or the script that "
        "SAGEMAKER_PROGRAM names; or set HF_MODEL_ID."
    )
