"""rollserve as users install it, in a fresh environment and away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from rollserve.kernels.cpu import instruction_sets
from tests.support import tiny
from tests.support.server import Server

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_with_the_tuned_kernels(source, tiny_llama, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip, requirement = tmp_path / "env/bin/pip", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    options = "--no-compile", "--constraint", ROOT / "constraints.txt"
    subprocess.run([pip, "install", *options, requirement], check=True)

    monkeypatch.setattr("tests.support.server.ROLLSERVE", tmp_path / "env/bin/rollserve")
    with Server(tiny_llama, cwd=tmp_path) as server:
        assert f"handle() in {tmp_path}/env" in server.log
        assert server.info["kernels"] == instruction_sets()[0]
        assert server.generate("Gulls")["generated_text"] == tiny.Oracle(tiny_llama).text(
            "Gulls", 30
        )
    subprocess.run(
        [tmp_path / "env/bin/python", "-c", "import djl_python.huggingface"],
        check=True,
        cwd=tmp_path,
    )
