"""Finds a deployment's settings and weights as the server would, and downloads no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.fetch import has_weights
from rollserve.artifacts.gguf_files import choose_gguf_model, gguf_models_in, is_gguf
from rollserve.artifacts.locate import descend, holds_a_model, is_hub_id, is_s3, why_not_a_model
from rollserve.config import SAGEMAKER_MODEL_DIR, hosting_standards
from rollserve.config.adapters import ADAPTER_CONFIG
from rollserve.config.entry_point import has_own_code
from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.config.torchserve import MANIFEST
from rollserve.errors import StartupError
from rollserve.files import read_json
from rollserve.fit.folders import Folder, Outline, outline_archive
from rollserve.fit.remote import HubFolder, S3Folder, unreadable_archive


@dataclass(frozen=True)
class Place:
    """A model's folder or GGUF file, and the means to read the files there."""

    folder: Folder
    path: Path


@dataclass(frozen=True)
class Located:
    """A deployment's settings, and where its weights are."""

    settings: Settings
    weights: Place
    has_handler: bool  # of the user's own, which may load the weights in any way
    has_adapter: bool


class Locator:
    """Resolves the names of models: paths, S3 URIs and Hub ids."""

    def __init__(self, environ: Mapping[str, str], region: str | None) -> None:
        self._environ, self._region = environ, region

    def locate(self, target: str | None, flags: Mapping[str, str]) -> Located:
        if target is None:
            target = next((str(d) for d in (SAGEMAKER_MODEL_DIR, Path()) if holds_a_model(d)), None)
        home = self._open(target, None) if target else None
        named = home if home and not home.path.is_dir() else None  # a GGUF file
        if named:
            home = None
        elif target and not home:
            if not is_hub_id(target):
                raise StartupError(f"{target} does not exist, and is not a Hub id (owner/name).")
            flags = {**flags, "model_id": target}
        settings = self._settings(home, flags)
        if settings.model_id and not named:
            named = self._find(settings.model_id, settings.revision, home)
            is_folder = named.path.is_dir() and not isinstance(named.folder, HubFolder)
            if is_folder and not (home and holds_a_model(home.path)):
                home = named  # which may have properties and a handler
                settings = self._settings(home, flags)
        weights = named or home
        if weights is None or (weights.path.is_dir() and not holds_a_model(weights.path)):
            message = why_not_a_model(weights.path if weights else Path.cwd())
            raise StartupError(as_given(message, weights))
        has_adapter = any(p and (p.path / ADAPTER_CONFIG).is_file() for p in (home, weights))
        if (weights.path / ADAPTER_CONFIG).is_file() and not has_weights(weights.path):
            weights = self._base_of(weights)
        return Located(settings, _gguf_or(weights), self._has_handler(home, settings), has_adapter)

    def _settings(self, home: Place | None, flags: Mapping[str, str]) -> Settings:
        return Configuration.gather(home.path if home else None, self._environ, flags).settings()

    def _has_handler(self, home: Place | None, settings: Settings) -> bool:
        folder = home.path if home else None
        if folder and (folder / MANIFEST).exists():
            return True
        # AWS's vLLM container loads the model itself, whatever its model.py does.
        is_hosted = hosting_standards.mark_of(folder, self._environ)
        return not is_hosted and has_own_code(folder, settings)

    def _base_of(self, adapter: Place) -> Place:
        config = read_json(adapter.path / ADAPTER_CONFIG)
        if not (name := config.get("base_model_name_or_path")):
            raise StartupError(f"{ADAPTER_CONFIG} names no base model. Set option.model_id to it.")
        return self._find(str(name), config.get("revision"), adapter)

    def _find(self, name: str, revision: str | None, home: Place | None) -> Place:
        if place := self._open(name, home):
            return place
        if not is_hub_id(name):
            raise StartupError(
                f"The weights are to be in {name}, which is not here, and is not a Hub id "
                "(owner/name). Check the folder that has them."
            )
        token = self._environ.get("HF_TOKEN") or self._environ.get("HUGGING_FACE_HUB_TOKEN")
        folder = HubFolder(name, revision, token or None)
        return Place(folder, folder.gguf_file or folder.root)

    def _open(self, name: str, home: Place | None) -> Place | None:
        """Opens a folder, an archive, a GGUF file or an S3 URI. Returns None for other names."""
        if is_s3(name):
            remote = S3Folder(name, self._region)
            file = remote.root / Path(name).name
            return Place(remote, file) if is_gguf(name) else _unwrapped(Place(remote, remote.root))
        path = Path(name).expanduser()
        if home and path.is_relative_to(SAGEMAKER_MODEL_DIR):
            inside = path.relative_to(SAGEMAKER_MODEL_DIR)
            # The model's folder may be a subfolder of what is deployed, or have been packed alone.
            path = home.folder.root / inside
            path = path if path.exists() else home.path / inside
        path = (home.path if home else Path.cwd()) / path
        if not path.exists():
            return None
        is_inside = home and path.is_relative_to(home.folder.root)
        place = Place(home.folder if home and is_inside else Folder(path), path)
        if path.is_dir():
            return _unwrapped(place)
        if is_archive(name):
            return _unpacked(place)
        if not is_gguf(name):
            raise StartupError(
                f"{name} is a file. Give the model's folder, a .tar.gz of it, or a .gguf file."
            )
        return place


def as_given(message: str, place: Place | None) -> str:
    """Replaces the path of an outline, in a message, with the name that the user knows."""
    if place and isinstance(place.folder, Outline):
        return message.replace(str(place.folder.root), place.folder.source.rstrip("/"))
    return message


def _unwrapped(place: Place) -> Place:
    """Returns the model's own folder, which may be a subfolder, or be in a lone archive."""
    path = descend(place.path)
    archives = [file for file in path.glob("[!.]*") if is_archive(file.name) and file.is_file()]
    if len(archives) == 1 and not holds_a_model(path):
        return _unpacked(Place(place.folder, archives[0]))
    return Place(place.folder, path)


def _unpacked(archive: Place) -> Place:
    if isinstance(archive.folder, Outline):
        raise unreadable_archive(as_given(str(archive.path), archive))
    outline = outline_archive(archive.path)
    return Place(outline, descend(outline.root))


def _gguf_or(place: Place) -> Place:
    models = gguf_models_in(place.path) if place.path.is_dir() else []
    if not models or has_weights(place.path):
        return place
    where = as_given(str(place.path), place)
    chosen = choose_gguf_model(models, None, where, "Set option.model_id to one.")
    return Place(place.folder, place.path / chosen)
