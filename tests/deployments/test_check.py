"""`rollserve check`, as a user runs it."""

import json
import shutil
import tarfile

import pytest

from tests.support import tiny
from tests.support.server import model_folder, run


def findings(target, status):
    """By topic. The exit status must agree with them."""
    result = run("check", target, "--json")
    verdict = json.loads(result.stdout)
    failed = any(finding["status"] == "error" for finding in verdict["findings"])
    assert (result.returncode, verdict["ok"]) == (failed, not failed)
    return {f["topic"]: f["message"] for f in verdict["findings"] if f["status"] == status}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "m")


def test_an_archive_of_a_folder_with_small_mistakes(folder, tmp_path):
    handler = "print('noise')\nfrom djl_python.huggingface import handle"
    model_folder(folder, "option.max_modle_len=64", handler)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content")
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(folder, "nested")
    warnings = findings(tmp_path / "model.tar.gz", "warning")
    assert warnings.keys() == {"settings", "chat template"}
    assert "option.max_model_len" in warnings["settings"]
    assert "Mend chat_template.jinja" in warnings["chat template"]


def test_the_table_for_a_hub_id():
    result = run("check", "distilbert/distilgpt2")
    rows = [line.split("  ") for line in result.stdout.splitlines() if line.startswith("ok")]
    topics = {"settings", "weights", "tokenizer", "chat template", "memory", "backend", "proof"}
    assert (result.returncode, {row[1] for row in rows}) == (0, topics)
    assert result.stdout.endswith("It will serve.\n")


@pytest.mark.parametrize(
    ("spoil", "topic", "remedy"),
    [
        (lambda f: model_folder(f, "option.dtype=fp12"), "settings", "use one of auto, fp32"),
        (lambda f: model_folder(f, handler="import wombat"), "handler", "No module named 'wombat'"),
        (lambda f: (f / "config.json").unlink(), "layout", "Nothing to serve"),
        (lambda f: (f / "model.safetensors").write_text("oid sha256:0"), "weights", "download it"),
        (lambda f: (f / "generation_config.json").write_text('{"a": 1,}'), "weights", "Mend its"),
        (
            lambda f: (f / "config.json").rename(f / "adapter_config.json"),
            "weights",
            "set to the base model",
        ),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer", "Save the model's tokenizer"),
        (lambda f: tiny.edit_json(f / "config.json", model_type="x"), "backend", "model_type 'x'"),
    ],
    ids=range(8),
)
def test_what_would_stop_serving(folder, spoil, topic, remedy):
    spoil(folder)
    assert remedy in findings(folder, "error")[topic]


def test_a_handler_that_keeps_its_warm_up_to_itself(folder):
    model_folder(folder, handler="def handle(inputs): pass")
    assert "nothing was proved" in findings(folder, "warning")["handler"]


def test_archives_that_are_cut_short_or_reach_outside(folder, tmp_path):
    path = tmp_path / "model.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, ".")
    path.write_bytes(path.read_bytes()[:-5000])
    assert "not a whole tar archive" in findings(path, "error")["layout"]
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder / "config.json", "../config.json")
    assert "reaches outside" in findings(path, "error")["layout"]
