"""Downloads a model from the Hugging Face Hub, or finds it in the Hub's cache."""

import inspect
import io
import logging
import re
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from rollserve.artifacts.gguf_files import choose_gguf_model, gguf_models_among, parts_of
from rollserve.config.adapters import ADAPTER_CONFIG
from rollserve.errors import StartupError
from rollserve.files import read_json
from rollserve.logs import ProgressLog

logger = logging.getLogger(__name__)

WantedWeights = Literal["all", "adapter", "none"]

_LIST_SECONDS = 30
_FILES_AT_ONCE = 8
_SMALL_FILES = [
    "*.json", "*.txt", "*.jinja", "*.py",
    "*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm", "bpe.codes",
]  # fmt: skip
_SUBFOLDERS = "[!0-9]*/*"  # all but the likes of 1_Pooling/, which describe an embedding model
_TRAINING_LOGS = ["*_results.json", "trainer_state.json"]  # which mirrors list, and may not hold
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/.*\.jinja")
# At the top only, since a training run leaves a copy in each checkpoint-*/. The `consolidated`
# files are another copy, in Mistral's own layout.
_UNINDEXED_SHARD = re.compile(r"(?!consolidated)[^/]*\.safetensors")
_OTHER_FRAMEWORKS = [
    "tf*", "flax*", "rust*", "*onnx*", "*openvino*", "*.mlmodel", "*.tflite", "*.ckpt",
]  # fmt: skip


def download_model(name: str, revision: str | None, weights: WantedWeights = "all") -> Path:
    """Fetches a repository's small files and one copy of its weights, and returns their folder.

    Of `REPO:QUANT`, or a repository that has only GGUF files, it fetches one and returns that.
    """
    repo_id, _, quant = name.partition(":")
    with explaining_failure(repo_id, revision):
        snapshot = _Snapshot(repo_id, revision)
        if weights == "all" and (quant or has_only_gguf(snapshot.files)):
            return _download_gguf(snapshot, repo_id, quant)
        files = snapshot.files - _matching(snapshot.files, _TRAINING_LOGS)
        snapshot.fetch(_matching(files, _SMALL_FILES) - _matching(files, [_SUBFOLDERS]))
        wanted = [name for name in files if _NAMED_TEMPLATE.fullmatch(name)]
        if weights != "none" and ADAPTER_CONFIG in files:
            wanted += _adapter_files(files)
        if weights == "all" and "config.json" in files:
            stored = weight_files(files, snapshot.folder)
            if snapshot.hub_error and not (stored or ADAPTER_CONFIG in files):  # partly cached
                raise snapshot.hub_error
            wanted += stored
        snapshot.fetch(wanted)
        snapshot.save_ref()
        return snapshot.folder


def has_only_gguf(files: Collection[str]) -> bool:
    others = _matching(files, ["*.safetensors", "pytorch_model*.bin", ADAPTER_CONFIG])
    return bool(gguf_models_among(files)) and not others


def _download_gguf(snapshot: "_Snapshot", repo_id: str, quant: str) -> Path:
    models = gguf_models_among(snapshot.files)
    remedy = (
        f"Choose one, as in {repo_id}:{Path(models[0]).name}." if models else f"Leave out :{quant}."
    )
    try:
        chosen = choose_gguf_model(models, quant, repo_id, remedy)
    except StartupError:
        if snapshot.hub_error:  # so the list is only the cache's
            raise snapshot.hub_error from None
        raise
    snapshot.locate_by(chosen)
    snapshot.fetch(parts_of(chosen))
    snapshot.save_ref()
    return snapshot.folder / chosen


def download_repository(repo_id: str, revision: str | None) -> Path:
    """Fetches all but second copies of the weights, for a toolkit script that may read any file."""
    with explaining_failure(repo_id, revision):
        snapshot = _Snapshot(repo_id, revision)
        wanted = snapshot.files - _matching(snapshot.files, _OTHER_FRAMEWORKS)
        if any(name.endswith(".safetensors") and "/" not in name for name in wanted):
            wanted -= _matching(wanted, ["pytorch_model*"])
        logs = _matching(wanted, _TRAINING_LOGS)
        snapshot.fetch(wanted - logs)
        for name in logs:
            with suppress(errors.EntryNotFoundError):
                snapshot.fetch([name])
        snapshot.save_ref()
        return snapshot.folder


def download_code(repo_id: str, revision: str | None) -> Path:
    """Fetches a repository's `code/`, and returns the folder that holds it."""
    with explaining_failure(repo_id, revision):
        snapshot = _Snapshot(repo_id, revision)
        snapshot.fetch(_matching(snapshot.files, ["code/*"]))
        return snapshot.folder


class _Snapshot:
    """One commit of a repository: its files' names, and the folder of the cache that they go to.

    It makes only the calls that transformers makes, since mirrors of the Hub answer those.
    `snapshot_download` also asks for a commit's tree, which some do not. With the Hub out of
    reach, the snapshot is whatever the cache holds.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        logger.info("Fetching %s from the Hugging Face Hub, or from its cache", repo_id)
        self._repo_id, self._revision = repo_id, revision or "main"
        self.hub_error: Exception | None = None
        self._folder: Path | None = None
        try:
            info = huggingface_hub.model_info(repo_id, revision=revision, timeout=_LIST_SECONDS)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:
            self.hub_error = error
            self._folder = _cached_folder(repo_id, revision, error)
            paths = (path for path in self.folder.rglob("*") if path.is_file())
            self.files = {str(path.relative_to(self.folder)) for path in paths}
            return
        self.files = {sibling.rfilename for sibling in info.siblings or ()}
        self._commit = info.sha  # by which all are fetched, in case the branch moves meanwhile

    @property
    def folder(self) -> Path:
        return self._folder or self.locate_by(
            min(self.files, key=lambda name: (not name.endswith("config.json"), len(name)))
        )

    def locate_by(self, name: str) -> Path:
        """Finds the folder by downloading one of its files, unless it is known."""
        if self._folder is None:
            self._folder = self._download(name, self._commit).parents[name.count("/")]
        return self._folder

    def save_ref(self) -> None:
        """Points the branch at this commit in the cache, for a later start with no network.

        It comes last, so that an interrupted download leaves the branch on a whole snapshot.
        """
        commit, ref = self.folder.name, self.folder.parents[1] / "refs" / self._revision
        with suppress(OSError):  # a cache may be read-only
            if self._revision != commit and not (ref.is_file() and ref.read_text() == commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                unfinished = ref.with_name(f".{uuid.uuid4()}")
                unfinished.write_text(commit)
                unfinished.replace(ref)

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those that are not cached. The folder is named after their commit."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(lambda name: self._download(name, self.folder.name), missing))

    def _download(self, name: str, revision: str | None) -> Path:
        download, options = huggingface_hub.hf_hub_download, {}
        # Clients before 1.1, which transformers 4 needs, take no class.
        if not sys.stderr.isatty() and "tqdm_class" in inspect.signature(download).parameters:
            options["tqdm_class"] = _LoggedProgress
        return Path(download(self._repo_id, name, revision=revision, **options))  # type: ignore[call-overload]


def _cached_folder(repo_id: str, revision: str | None, unreachable: Exception) -> Path:
    """Returns the cache's snapshot of a revision. Without one, it raises the Hub's error."""
    try:
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, allow_patterns=["config.json"], local_files_only=True
        )
    except errors.LocalEntryNotFoundError:
        raise unreachable from None
    logger.info("Taking the cached files of %s, as the Hub lists none: %s", repo_id, unreachable)
    return Path(folder)


@contextmanager
def explaining_failure(repo_id: str, revision: str | None) -> Iterator[None]:
    """Turns the Hub client's errors into a StartupError that has the remedy."""
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError:
        remedy = "it is gated. Accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        remedy = f"it has no revision {revision!r}. Check option.revision"
    except errors.RepositoryNotFoundError:
        remedy = "there is no such folder or model. Check the name; a private one needs HF_TOKEN"
    except Exception as error:  # the Hub client's HTTP library, and so its errors, vary by version
        remedy = f"{error}\nCheck the name and the network, or serve a folder with the weights"
    else:
        return
    raise StartupError(f"Cannot fetch {repo_id}: {remedy}.")


def _matching(names: Iterable[str], patterns: list[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def _adapter_files(files: Collection[str]) -> list[str]:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if name in files:
            return [name]
    return []


def weight_files(files: Collection[str], folder: Path) -> list[str]:
    """Returns the files of the best format. Repositories often hold the weights several times."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{whole}.index.json"
        listed = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
        if any(shard in files for shard in listed):
            return sorted(listed)
        if whole in files:
            return [whole]
    return [name for name in files if _UNINDEXED_SHARD.fullmatch(name)]


class _LoggedProgress(tqdm):  # type: ignore[type-arg]
    """Turns the Hub client's bars into log lines. It would hide them where there is no terminal."""

    _log = ProgressLog(first_after=0)  # shared, since the client draws several bars at once

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n and self.unit == "B":
            self._log.update(self.format_meter(**{**self.format_dict, "ncols": 0}))
