import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rollserve.artifacts.fetch import fetch_model
from rollserve.artifacts.hub import _LoggedProgress, weight_files
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.logs import ProgressLog
from tests.support.server import refusal


def test_a_download_logs_its_bytes_without_flooding(caplog, monkeypatch):
    monkeypatch.setattr(_LoggedProgress, "_log", ProgressLog(first_after=0))
    caplog.set_level(logging.INFO)
    with _LoggedProgress(total=1000, unit="B", desc="Downloading", name="hub") as bar:
        for _ in range(10):
            bar.update(100)
            bar.refresh()
    (line,) = caplog.messages
    assert "100/1000" in line


@pytest.mark.parametrize(
    ("model_id", "reason"),
    [("./weights", "there is no folder {}/weights"), (None, "no config.json in {}")],
)
def test_a_model_that_is_not_there(tmp_path, model_id, reason):
    with pytest.raises(StartupError, match=reason.format(tmp_path)):
        fetch_model(Settings(model_id=model_id), tmp_path)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("model.safetensors pytorch_model.bin other.safetensors", "model.safetensors"),
        ("a.bin b.bin other.safetensors", "a.bin b.bin"),
        ("pytorch_model.bin other.safetensors", "pytorch_model.bin"),
        ("x.safetensors consolidated.safetensors checkpoint-1/x.safetensors", "x.safetensors"),
    ],
)
def test_one_copy_of_the_weights_is_chosen(tmp_path, files, expected):
    index = '{"weight_map": {"x": "a.bin", "y": "b.bin", "z": "b.bin"}}'
    (tmp_path / "pytorch_model.bin.index.json").write_text(index)
    assert weight_files(files.split(), tmp_path) == expected.split()


def test_the_hub_is_asked_for_the_revision_with_the_token(tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_TOKEN": "hf_private", "HF_HUB_OFFLINE": "0"}
        log = refusal("--model-id", "team/model", "--revision", "v2", env=env)
        hub.shutdown()
    assert ("/api/models/team/model/revision/v2", "Bearer hf_private") in asked
    assert "it has no revision 'v2'" in log
    assert "hf_private" not in log
