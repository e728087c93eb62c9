"""File access whose failures become a StartupError with the file's name and a remedy."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollserve.errors import StartupError, UnsupportedModelError

_DOWNLOAD_AGAIN = "If it is cut short, or is a Git LFS pointer, download it again."


def read_json(path: Path, kind: type = dict) -> Any:
    """Reads a JSON file whose top level is of this `kind`."""
    with reading(path, "Mend its JSON."):
        return kind(json.loads(path.read_bytes()))


@contextmanager
def reading(file: Path, remedy: str = _DOWNLOAD_AGAIN) -> Iterator[None]:
    """Explains any failure in the block as a failure to read `file`."""
    try:
        yield
    except (MemoryError, UnsupportedModelError):
        raise
    except Exception as error:
        if not file.exists():
            raise StartupError(f"{file} is missing. Download the whole model again.") from None
        raise StartupError(f"Cannot read {file}: {error}. {remedy}") from None


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explains any failure in the block as a failure to write weights to `folder`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # safetensors has errors of its own for a full disk
        raise StartupError(
            f"Cannot write the weights to {folder}: {error}. Set TMPDIR to a folder with room."
        ) from None
