"""Finds the folders with a model's weights, fine-tune and tokenizer, and fetches remote ones."""

from pathlib import Path
from typing import NamedTuple

from rollserve.artifacts.gguf_files import choose_gguf_model, gguf_models_in, is_gguf
from rollserve.artifacts.hub import WantedWeights, download_model
from rollserve.artifacts.locate import gguf_file, is_hub_id, stage
from rollserve.artifacts.scratch import Scratch
from rollserve.config.adapters import ADAPTER_CONFIG, stray_adapters
from rollserve.config.settings import Settings
from rollserve.errors import StartupError, some
from rollserve.files import read_json

_scratch = Scratch()  # for an archive that a handler names; the front unpacks the settings' own


class Sources(NamedTuple):
    """The folders that a model is made of."""

    base: Path  # or a GGUF file
    adapter: Path | None = None  # a PEFT fine-tune of the base
    tokenizer: Path | None = None  # `option.tokenizer`


def fetch_sources(settings: Settings, model_dir: Path) -> Sources:
    """Returns the folders that make up the model.

    An adapter in the model folder is the model, and `option.model_id` is then its base.
    """
    named = fetch_model(settings, model_dir)
    tokenizer = fetch_tokenizer(settings, model_dir)
    adapters = {f.resolve(): f for f in (model_dir, named) if (f / ADAPTER_CONFIG).is_file()}
    if len(adapters) > 1:
        raise StartupError(
            f"Both {model_dir} and option.model_id={settings.model_id} hold an adapter. "
            "Set option.model_id to the base model, or remove one of them."
        )
    adapter = next(iter(adapters.values()), None)
    if adapter == named and not has_weights(named):
        return Sources(_fetch_base(named), adapter, tokenizer)
    return Sources(named, adapter, tokenizer)


def unserved_adapters(settings: Settings, model_dir: Path, sources: Sources) -> str | None:
    """Returns a warning about adapters that will not serve. Raises if one was surely meant to."""
    strays = [] if sources.adapter else stray_adapters(model_dir)
    if model_dir in strays:
        raise StartupError(
            f"{model_dir} has an adapter's weights, and no {ADAPTER_CONFIG}. Add that file to "
            "serve the fine-tune, or remove them to serve the base model."
        )
    if not strays or settings.lora or "enable_lora" in settings.model_fields_set:
        return None  # the strays are there to be loaded by name, or by the user's own code
    names = some([f"{folder.relative_to(model_dir)}/" for folder in strays])
    remedy = f"To serve one, move its files up into {model_dir}"
    # Weights beside them are often the merged result, on which they would be applied twice.
    if sources.base.resolve().is_relative_to(model_dir.resolve()):
        return f"The adapter in {names} is not served: the weights alone are. {remedy}."
    raise StartupError(
        f"The adapter in {names} would not be served. {remedy}. "
        "To serve the base model alone, set option.enable_lora=false."
    )


def fetch_model(settings: Settings, model_dir: Path) -> Path:
    """Returns the folder or GGUF file that `option.model_id` names, or else the model folder."""
    folder = model_dir
    if settings.model_id:
        folder = _find("option.model_id", settings.model_id, settings.revision, model_dir)
    folder = _gguf_or(folder)
    if not any(
        path.is_file() for path in (folder, folder / "config.json", folder / ADAPTER_CONFIG)
    ):
        raise StartupError(
            f"There is no config.json in {folder}. Put the output of save_pretrained() there, "
            "or set option.model_id to a Hub id or to the folder with the weights."
        )
    return folder


def fetch_tokenizer(settings: Settings, model_dir: Path) -> Path | None:
    """Returns the folder that `option.tokenizer` names, if it is set."""
    if not (name := settings.tokenizer):
        return None
    return _find("option.tokenizer", name, settings.tokenizer_revision, model_dir, "none")


def fetch_draft_model(name: str, revision: str | None, model_dir: Path) -> Path:
    return _gguf_or(_find("option.speculative_draft_model", name, revision, model_dir))


def fetch_adapter(source: str) -> Path:
    """Returns an adapter's folder, given that or a Hub id, as `owner/name[@revision]`."""
    repo_id, _, revision = source.partition("@")
    if Path(source).exists() or not is_hub_id(repo_id):
        return Path(source)
    return download_model(repo_id, revision or None, "adapter")


def _find(
    key: str, name: str, revision: str | None, base: Path, weights: WantedWeights = "all"
) -> Path:
    """Returns the local folder for a path, an archive, an S3 URI or a Hub id that `key` gave."""
    if folder := stage(name, base, _scratch):
        return folder
    if weights == "all" and (file := gguf_file(name, base)):
        return file
    if not is_hub_id(name):
        path = base / name
        missing = f"there is no {'file' if is_gguf(name) else 'folder'} {path}."
        if is_gguf(name) and (others := gguf_models_in(path.parent)):
            missing += f" Its folder has {', '.join(others)}."
        raise StartupError(f"{key}={name!r} is not a Hub id (owner/name), and {missing}")
    return download_model(name, revision, weights)


def _gguf_or(folder: Path) -> Path:
    """Returns a folder's GGUF model, if it has no other kind; and else the folder."""
    models = gguf_models_in(folder)
    if not models or has_weights(folder) or (folder / ADAPTER_CONFIG).is_file():
        return folder
    remedy = "Name one: give its path, or set option.model_id to it."
    return folder / choose_gguf_model(models, None, str(folder), remedy)


def has_weights(folder: Path) -> bool:
    """Whether a folder holds a whole model. Some trainers save only a config beside an adapter."""
    files = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    is_whole = any(not file.name.startswith("adapter_") for file in files)
    return is_whole and (folder / "config.json").is_file()


def _fetch_base(adapter: Path) -> Path:
    """Returns the folder of the base model that an adapter's config names."""
    key = "base_model_name_or_path"
    try:
        config = read_json(adapter / ADAPTER_CONFIG)
        if not config.get(key):
            raise StartupError(f"Its {ADAPTER_CONFIG} has no {key}.")
        base = _gguf_or(_find(key, str(config[key]), config.get("revision"), adapter))
        if (base / ADAPTER_CONFIG).is_file() or not (base.is_file() or has_weights(base)):
            raise StartupError(f"Its {key}, {config[key]}, is not a whole model.")
    except StartupError as error:
        raise StartupError(
            f"{adapter} holds an adapter, whose base model cannot be found. {error}\n"
            "Serve the adapter's folder, with option.model_id or HF_MODEL_ID set to the base model."
        ) from None
    return base
