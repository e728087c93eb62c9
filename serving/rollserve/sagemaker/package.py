"""A model folder as the model.tar.gz that SageMaker unpacks into /opt/ml/model."""

import logging
import tarfile
from collections.abc import Iterator
from pathlib import Path

from rollserve.config.locate import holds_a_model, why_not_a_model
from rollserve.config.sources import Configuration
from rollserve.errors import ToolError
from rollserve.logs import progress
from rollserve.resources import format_bytes

logger = logging.getLogger(__name__)


def package(folder: Path, archive: Path) -> None:
    """Links are replaced by what they point to, since the Hub's cache is made of them."""
    if not folder.is_dir():
        raise ToolError(f"{folder} is not a folder. Give the one with the model's files.")
    if not holds_a_model(folder):
        inner = [child for child in folder.glob("[!.]*") if holds_a_model(child)]
        if len(inner) != 1:
            raise ToolError(why_not_a_model(folder))
        folder = inner[0]
    configuration = Configuration.gather(folder, {})
    configuration.settings()  # a bad value is better found now than ten minutes into a deployment
    for warning in configuration.warnings():
        logger.warning("%s", warning)

    partial = archive.with_name(f".{archive.name}.partial")
    files = [path for path in _files(folder, ()) if path.resolve() != archive.resolve()]
    try:
        # Weights hardly compress, so a higher level would cost minutes for nothing.
        with tarfile.open(partial, "w:gz", compresslevel=1, dereference=True) as tar:
            for path in progress(files, "Packing"):
                tar.add(path, str(path.relative_to(folder)), filter=_for_anyone)
        partial.replace(archive)
    except OSError as error:
        raise ToolError(f"Cannot pack {folder} into {archive}: {error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    logger.info("Packed %d files in %s", len(files), format_bytes(archive.stat().st_size))


def _files(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        raise ToolError(f"{folder} is a link to a folder that holds it. Remove it.")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":  # .git, and secrets in .env
            logger.info("Leaving out %s", path)
        elif path.is_dir():
            yield from _files(path, (*ancestors, folder.resolve()))
        elif path.is_file():
            yield path
        else:
            raise ToolError(f"{path} is a broken link, or not a file. Mend it or remove it.")


def _for_anyone(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
