"""Unpacks a model.tar.gz."""

import tarfile
import zlib
from pathlib import Path

from rollserve.errors import StartupError

_REMEDY = "Make it with: tar -czhf model.tar.gz -C FOLDER ."


def unpack(archive: Path, folder: Path) -> None:
    """Nothing in it can write, or point, outside the folder."""
    if not hasattr(tarfile, "data_filter"):
        raise StartupError(
            "This Python cannot unpack archives safely. Update it, or unpack by hand."
        )
    try:
        with tarfile.open(archive) as members:
            members.extractall(folder, filter="data")
    except tarfile.FilterError as error:
        raise StartupError(f"{archive} reaches outside itself: {error}. {_REMEDY}") from None
    except (tarfile.TarError, EOFError, zlib.error):
        raise StartupError(f"{archive} is not a whole tar archive. {_REMEDY}") from None
    except OSError as error:
        raise StartupError(f"Cannot unpack {archive} into {folder}: {error}.") from None
