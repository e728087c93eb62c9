"""Finds the folder with a model's weights, downloading it from the Hub if need be."""

import io
import logging
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from rollserve.config.locate import is_hub_id, stage
from rollserve.config.scratch import Scratch
from rollserve.config.settings import Settings
from rollserve.errors import StartupError

logger = logging.getLogger(__name__)

_scratch = Scratch()  # for an archive that a handler names; the front unpacks the settings' own
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Repositories often hold the same weights in several formats. We take the first that is there.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SUBFOLDERS = "[!0-9]*/*"  # but for the likes of 1_Pooling/, which describe an embedding model


def fetch_model(settings: Settings, model_dir: Path) -> Path:
    model_id = settings.model_id
    folder = stage(model_id, model_dir, _scratch) if model_id else model_dir
    if folder is None:
        if not (model_id and is_hub_id(model_id)):
            raise StartupError(
                f"option.model_id={model_id!r} is not a Hub id (owner/name), "
                f"and there is no folder {model_dir / (model_id or '')}."
            )
        folder = _download(model_id, settings.revision)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"There is no config.json in {folder}. Put the output of save_pretrained() there, "
            "or set option.model_id to a Hub id or to the folder with the weights."
        )
    return folder


def fetch_adapter(source: str) -> Path:
    """From a folder, or from the Hub as `owner/name` or `owner/name@revision`."""
    repo_id, _, revision = source.partition("@")
    if Path(source).exists() or not is_hub_id(repo_id):
        return Path(source)
    return _download(repo_id, revision or None, _ADAPTER_FILES)


def _download(repo_id: str, revision: str | None, formats: tuple[str, ...] = _WEIGHT_FILES) -> Path:
    logger.info("Fetching %s from the Hugging Face Hub, or from its cache", repo_id)
    try:
        for weights in formats:
            snapshot = huggingface_hub.snapshot_download(
                repo_id,
                revision=revision,
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=[_SUBFOLDERS],
                tqdm_class=None if sys.stderr.isatty() else _LoggedProgress,
            )
            if any(Path(snapshot).glob(weights)):
                break
    except errors.GatedRepoError:
        remedy = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        remedy = f"it has no revision {revision!r}. Check option.revision"
    except errors.RepositoryNotFoundError:
        remedy = "there is no such folder or model. Check the name; a private one needs HF_TOKEN"
    except Exception as error:  # the Hub client's HTTP library, and so its errors, vary by version
        remedy = f"{error}\nCheck the name and the network, or serve a folder with the weights"
    else:
        return Path(snapshot)
    raise StartupError(f"Cannot fetch {repo_id}: {remedy}.")


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
    """The Hub client's bars as log lines. It would hide them where there is no terminal."""

    _logged_at = 0.0  # the client redraws on its own, whatever interval it was given

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n and self.unit == "B" and time.monotonic() - _LoggedProgress._logged_at >= 5:
            _LoggedProgress._logged_at = time.monotonic()
            logger.info("%s", self.format_meter(**{**self.format_dict, "ncols": 0}))
