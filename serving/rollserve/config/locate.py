"""What `rollserve serve` was pointed at: a model folder, a model on the Hub, or both."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollserve.config.settings import Settings
from rollserve.config.sources import PROPERTIES_FILE, Configuration
from rollserve.errors import StartupError

SAGEMAKER_MODEL_DIR = Path("/opt/ml/model")
_MARKS_OF_A_MODEL = (PROPERTIES_FILE, "model.py", "config.json")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


@dataclass(frozen=True)
class Deployment:
    model_dir: Path | None  # None when there is nothing but a Hub id
    configuration: Configuration
    settings: Settings

    @classmethod
    def locate(
        cls, target: str | None, environ: Mapping[str, str], flags: Mapping[str, str] = {}
    ) -> "Deployment":
        model_dir = None
        if target is None:
            model_dir = next(filter(_holds_a_model, (SAGEMAKER_MODEL_DIR, Path.cwd())), None)
        elif (path := Path(target).expanduser()).is_dir():
            model_dir = _unwrap(path.resolve())
        elif path.exists():
            raise StartupError(f"{target} is a file. Give the folder that holds the model.")
        elif is_hub_id(target) and not target.endswith((".tar.gz", ".tgz", ".tar")):
            flags = {**flags, "model_id": target}
        else:
            raise StartupError(f"{target} does not exist, and is not a Hub id (owner/name).")

        configuration = Configuration.gather(model_dir, environ, flags)
        settings = configuration.settings()
        if not model_dir and settings.model_id and Path(settings.model_id).is_dir():
            # With no model folder to be relative to, it is relative to where the user stands.
            configuration = configuration.replacing(
                "model_id", str(Path(settings.model_id).resolve())
            )
            settings = configuration.settings()
        if not (settings.model_id or settings.entry_point or _holds_a_model(model_dir)):
            if model_dir and (model_dir / "adapter_config.json").exists():
                raise StartupError(
                    f"{model_dir} holds only an adapter. Merge it into its base model with PEFT's "
                    "merge_and_unload(), and save that."
                )
            raise StartupError(
                f"Nothing to serve in {model_dir or Path.cwd()}. Give a Hub id, or a folder with "
                f"one of {', '.join(_MARKS_OF_A_MODEL)}; or set HF_MODEL_ID."
            )
        return cls(model_dir, configuration, settings)

    @property
    def names(self) -> list[str]:
        """What `/predictions/{model}` answers to. LMI calls SageMaker's folder `model`."""
        given = (self.model_dir.name if self.model_dir else None, self.settings.model_id)
        spelt = (re.sub(r"\W", "_", name) for name in given if name)
        names = ("model", self.settings.served_model_name, *given, *spelt)
        return [name for name in dict.fromkeys(names) if name]


def _unwrap(folder: Path) -> Path:
    """An archive is often made of the model's folder, and not of its contents."""
    if _holds_a_model(folder):
        return folder
    inner = [
        child for child in folder.iterdir() if os.access(child, os.X_OK) and _holds_a_model(child)
    ]
    return inner[0] if len(inner) == 1 else folder


def _holds_a_model(folder: Path | None) -> bool:
    return folder is not None and any((folder / name).exists() for name in _MARKS_OF_A_MODEL)
