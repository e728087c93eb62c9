"""Chooses a model among the GGUF files of a folder or a repository."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from rollserve.errors import StartupError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# What lies beside the models. One that was quantised with an imatrix may have that in its name.
_NOT_MODELS = re.compile(r"^\.|^mtp-|mmproj|^(?!.*Q\d).*imatrix", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, given any one; or else just this name."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def gguf_models_among(names: Iterable[str]) -> list[str]:
    """Returns the GGUF files that are models, a split one by its first part.

    Qwen's repositories have some both whole and split, and then only the whole one counts.
    """
    ggufs = (n for n in names if is_gguf(n) and not _NOT_MODELS.search(PurePosixPath(n).name))
    models = {parts_of(name)[0] for name in ggufs}
    return sorted(n for n in models if not (_SPLIT.fullmatch(n) and f"{_stem(n)}.gguf" in models))


def gguf_models_in(folder: Path) -> list[str]:
    return gguf_models_among(path.name for path in folder.glob("*"))


def choose_gguf_model(models: list[str], wanted: str | None, where: str, remedy: str) -> str:
    """Returns the model whose name ends with `wanted`, such as Q4_K_M, or else the only one."""
    matching = models
    if wanted:
        ending = re.compile(rf"(^|[-./]|(?<!Q\d)_){re.escape(_stem(wanted))}$", re.IGNORECASE)
        matching = [name for name in models if ending.search(_stem(name))]
        # Q4_K_M is not UD-Q4_K_M, where there are both.
        stems = {name: ending.sub("", _stem(PurePosixPath(name).name)) for name in matching}
        matching = [n for n in matching if not any(_extends(stems[n], s) for s in stems.values())]
    if len(matching) == 1:
        return matching[0]
    found = "several GGUF models" if matching else "no GGUF model"
    listed = f" It has {', '.join(matching or models)}." if models else ""
    raise StartupError(f"{where} has {found}{f' for {wanted}' if wanted else ''}.{listed} {remedy}")


def _stem(name: str) -> str:
    if split := _SPLIT.fullmatch(name):
        return split[1]
    return name[: -len(".gguf")] if is_gguf(name) else name


def _extends(name: str, other: str) -> bool:
    return name != other and name.startswith(other)
