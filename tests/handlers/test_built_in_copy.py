"""A copy of the built-in handler serves from a model folder, and needs no internal name."""

import ast
import os
import shutil
import sys
from pathlib import Path

import pytest

from rollserve import api, model
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as, rungs
from tests.support.server import Server

SOURCE = Path(model.__file__).read_text()


def test_it_uses_only_public_names():
    used = set()
    for node in ast.walk(ast.parse(SOURCE)):
        match node:
            case ast.Import(names=aliases):
                used.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases):
                used.update(f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(value=ast.Name(id="api"), attr=name):
                used.add(f"rollserve.api.{name}")
    ours = {name for name in used if name.partition(".")[0] not in sys.stdlib_module_names}
    assert ours <= {"rollserve.api", *(f"rollserve.api.{name}" for name in api.__all__)}


def test_the_manual_lists_the_public_names():
    manual = (Path(__file__).parents[2] / "docs/handlers.md").read_text()
    assert [name for name in api.__all__ if f"`{name}" not in manual] == []


def test_a_copy_serves_the_model_and_its_adapters(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.py").write_text(SOURCE)
    adapted = save_adapter(tiny_llama, folder / "adapters/tuned")
    with Server(folder) as server:
        assert f"handle() in {folder / 'model.py'}" in server.log
        assert rungs(server.info) == [
            f"{'paged' if os.getenv('ON_VLLM') else 'native'} tuned passed"
        ]
        assert_answers_as(server, tiny.Oracle(tiny_llama), stagger=0.01)
        body = {"inputs": "A", "parameters": {"max_new_tokens": 8}, "adapters": "tuned"}
        assert server.post(body).json()["generated_text"] == adapted.text("A", 8)


@pytest.mark.own_engine
def test_its_dispatch_decides_the_backend(tiny_llama):
    found = api.find_model({"model_dir": str(tiny_llama)})
    assert (found.family, found.task, found.generates) == ("llama", "text-generation", True)
    api.start_scheduler_rolling_batch(found).running.engine.close()
    assert [attempt.backend for attempt in found.report.rungs] == ["transformers"]
