"""Installs a model's requirements.txt for its workers alone.

They go in a virtual environment that also sees ours. So pip fetches no second torch, and whatever
it replaces is replaced for that model only.
"""

import asyncio
import contextlib
import importlib.util
import logging
import os
import shlex
import site
import sys
import sysconfig
import venv
from collections import deque
from pathlib import Path

from rollserve.errors import StartupError

logger = logging.getLogger(__name__)


async def python_for(requirements: Path | None, scratch: Path) -> Path:
    """Installs the requirements, if any, and returns the interpreter for the model's workers."""
    # These two are AWS's vLLM container's. Its arguments need no requirements file.
    own_arguments = os.getenv("STANDARD_PIP_ARGS", "")
    is_off = os.getenv("STANDARD_AUTO_INSTALL_REQ", "").lower() == "false"
    if is_off or not (requirements or own_arguments):
        return Path(sys.executable)
    wanted = "STANDARD_PIP_ARGS" if own_arguments else requirements
    folder = requirements.parent if requirements else scratch
    logger.info("Installing %s", wanted)
    python = await asyncio.to_thread(_create_venv, scratch / "venv")
    options = ["--no-input", "--disable-pip-version-check", "--progress-bar", "off"]
    wheels = folder / "requirements"
    has_wheels = wheels.is_dir()
    if has_wheels:
        options += ["--find-links", str(wheels)]
    if os.getenv("DJL_OFFLINE", "").lower() == "true":
        options.append("--no-index" if has_wheels else "--no-deps")
    options += ["--requirement", str(requirements)]
    arguments = ["-m", "pip", "install", *(shlex.split(own_arguments) or options)]
    pip = await asyncio.create_subprocess_exec(
        python,
        *arguments,
        cwd=folder,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=1 << 24,  # an error may list every version of a package on one line
    )
    last_lines: deque[str] = deque(maxlen=8)
    try:
        assert pip.stdout
        async for data in pip.stdout:
            line = data.decode(errors="replace").rstrip()
            if line and not line.startswith("Requirement already satisfied"):
                logger.info("pip: %s", line)
                last_lines.append(line[:500])
        status = await pip.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            pip.kill()
    if status:
        raise StartupError(
            f"pip could not install {wanted}. Mend it, or put wheels in a requirements/ "
            "folder beside it and set DJL_OFFLINE=true. pip said:\n" + "\n".join(last_lines)
        )
    return python


def _create_venv(folder: Path) -> Path:
    """Creates a virtual environment that also sees our packages, and returns its interpreter."""
    # `system_site_packages` would give the base interpreter's, and ours may be a venv's.
    venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    ours = [path for path in sys.path if path in (*site.getsitepackages(), site.USER_SITE)]
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)})
    lines = (f"import site; site.addsitedir({path!r})\n" for path in ours)
    Path(packages, "zz-rollserve.pth").write_text("".join(lines))
    return folder / "bin" / "python"
