"""A model's folder, here or elsewhere, read without its weights.

A folder that is not on this disk gets a local outline: its configs and code, and an empty file in
place of each other one. The server's own code can then find the model and its settings there.
"""

import json
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from rollserve.artifacts.scratch import Scratch
from rollserve.errors import StartupError
from rollserve.files import reading

REQUESTS_AT_ONCE = 8

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DESCRIBES_A_MODEL = re.compile(
    r"(adapter_|hf_quant_|quantize_)?config\.json|MANIFEST\.json|.*\.(index\.json|properties|py|ya?ml)"
)


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    num_bytes: int


Header = dict[str, TensorHeader]


class Folder:
    """A folder on this disk."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def size(self, file: Path) -> int:
        with reading(file):
            return file.stat().st_size

    def header(self, file: Path) -> Header:
        """Returns the tensors of a safetensors file."""
        with reading(file), file.open("rb") as stream:
            return parse_header(read_header(stream))

    def unpacked_size(self) -> int | None:
        """Returns the size of all its files, if an endpoint would get them all."""
        return None


class Outline(Folder):
    """The local outline of a folder in an archive, on S3 or on the Hub."""

    def __init__(self, source: str) -> None:
        self._scratch = Scratch()
        super().__init__(self._scratch.path)
        self.source = source
        self.sizes: dict[str, int] = {}

    def add(self, name: str) -> Path:
        """Makes an empty file of this name, and returns it."""
        if ".." in PurePosixPath(name).parts:
            raise StartupError(f"{self.source} reaches outside itself, at {name}. Remove that.")
        path = self.root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    def fill(self, names: Iterable[str], fetch: Callable[[str], bytes]) -> None:
        """Adds these files, with the contents of those that describe a model."""
        paths = {name: self.add(name) for name in names}
        wanted = [name for name, path in paths.items() if _DESCRIBES_A_MODEL.fullmatch(path.name)]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for name, data in zip(wanted, pool.map(fetch, wanted), strict=True):
                paths[name].write_bytes(data)

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def size(self, file: Path) -> int:
        with reading(file):
            return self.sizes[self.name_of(file)]

    def unpacked_size(self) -> int | None:
        return sum(self.sizes.values())


def outline_archive(archive: Path) -> Outline:
    """Reads through a tar archive once, and keeps only the header of each safetensors file."""
    if archive.suffix.lower() == ".mar":
        raise StartupError(f"The size of the model in {archive} is known only to its handler.")
    outline, links = Outline(str(archive)), {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                if member.isdir() or PurePosixPath(member.name).name.startswith("._"):
                    continue
                path = outline.add(member.name)
                outline.sizes[outline.name_of(path)] = member.size
                if member.issym() or member.islnk():
                    base = path.parent if member.issym() else outline.root
                    links[path] = (base / member.linkname).resolve()
                elif data := members.extractfile(member):
                    path.write_bytes(_what_is_kept(path, data))
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise StartupError(
            f"Cannot read {archive}: {error}. Make it with: rollserve package FOLDER"
        ) from None
    _follow(links, outline)
    return outline


def read_header(stream: IO[bytes]) -> bytes:
    """Returns the start of a safetensors file: the length of its header, and the header."""
    start = stream.read(8)
    return start + stream.read(header_length(start) - 8)


def header_length(start: bytes) -> int:
    """Returns where the header ends. An absurd length is ignored, and `parse_header` refuses it."""
    length = int.from_bytes(start[:8], "little")
    return 8 + (length if length <= _MAX_HEADER_BYTES else 0)


def parse_header(start: bytes) -> Header:
    # The safetensors package reads only whole files.
    try:
        return {
            name: TensorHeader(
                own["dtype"], tuple(own["shape"]), own["data_offsets"][1] - own["data_offsets"][0]
            )
            for name, own in json.loads(start[8 : header_length(start)]).items()
            if name != "__metadata__"
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("it has no safetensors header") from None


def _what_is_kept(path: Path, data: IO[bytes]) -> bytes:
    if path.suffix == ".safetensors":
        return read_header(data)
    return data.read() if _DESCRIBES_A_MODEL.fullmatch(path.name) else b""


def _follow(links: Mapping[Path, Path], outline: Outline) -> None:
    for path, target in links.items():
        if target != path and target.is_relative_to(outline.root) and target.is_file():
            shutil.copyfile(target, path)
            outline.sizes[outline.name_of(path)] = outline.size(target)
