"""Which of a repository's files are fetched, from a Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.deployments.test_weight_files import sharded, take_tensors
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import assert_answers_as
from tests.support.gguf_files import save_gguf
from tests.support.server import Server, refusal

COMMIT = "c0ffee" * 6 + "c0ff"


@pytest.fixture
def hub(tmp_path):
    """Serves each folder under `tmp_path/team` as a repository. Gives a server's environment.

    As some mirrors do, it lists a repository's files by its branch, and has no commit's tree.
    """

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            if parts[0] == "api":
                folder = tmp_path.joinpath(*parts[2:4])
                if COMMIT in parts:
                    self.send_error(404)
                    return b""
                files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*.*")]
                data = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": files}).encode()
            else:
                data = tmp_path.joinpath(*parts[:2], *parts[4:]).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        server.shutdown()


def test_an_adapter_finds_its_base_whose_shards_have_any_name(hub, tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "team/base")
    sharded(indexed=True)(base, take_tensors(base))
    unwanted = ["model.fp32.safetensors", "pytorch_model.bin", "original/params.json"]
    unwanted += ["all_results.json", "trainer_state.json"]
    templates = {
        "chat_template.jinja": "plain",
        "additional_chat_templates/tool_use.jinja": "tools",
    }
    for name, text in (dict.fromkeys(unwanted, "{}") | templates).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)
    oracle = save_adapter(tiny_llama, adapter := tmp_path / "team/tuned")
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="team/base")

    with Server("team/tuned", env=hub) as server:
        assert_answers_as(server, oracle)
        chat = {"messages": [{"role": "user"}], "tools": [{"function": {"name": "go"}}]}
        assert server.post(chat, "/chat_tokenize").json()["templated_text"] == "tools"
    snapshot = tmp_path / f"cache/models--team--base/snapshots/{COMMIT}"
    assert [name for name in unwanted if (snapshot / name).exists()] == []
    with Server("team/tuned", env=hub | {"HF_HUB_OFFLINE": "1"}) as server:
        assert_answers_as(server, oracle)

    for shard in snapshot.glob("*.safetensors"):
        shard.unlink()
    assert "Cannot fetch team/base" in refusal("team/base", env=hub | {"HF_HUB_OFFLINE": "1"})


def test_only_the_gguf_file_that_is_named_is_fetched(hub, tmp_path):
    repository, plain = tmp_path / "team/tiny-GGUF", tmp_path / "plain"
    (repository / "Q8_0").mkdir(parents=True)
    oracle = save_gguf(plain, repository / "Q8_0/tiny-Q8_0.gguf", "Q8_0", split_max_tensors=12)
    for name in ("a-BF16.gguf", "tiny-UD-Q8_0.gguf", "mmproj-Q8_0.gguf", "config.json"):
        (repository / name).write_text("not wanted")
    assert "several GGUF models. It has Q8_0/tiny" in refusal("team/tiny-GGUF", env=hub)
    for env in (hub, hub | {"HF_HUB_OFFLINE": "1"}):
        with Server("team/tiny-GGUF:q8_0", "--dtype", "fp32", env=env) as server:
            assert_answers_as(server, oracle)
    fetched = (tmp_path / f"cache/models--team--tiny-GGUF/snapshots/{COMMIT}").rglob("*.*")
    assert sorted(path.name for path in fetched) == [
        f"tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)
    ]


def test_a_toolkit_script_is_found_on_a_mirror(hub, tiny_llama, tmp_path):
    (code := shutil.copytree(tiny_llama, tmp_path / "team/scripted") / "code").mkdir()
    (code / "inference.py").write_text("def predict_fn(data, model): return 'scripted'")
    toolkit = {"HF_MODEL_ID": "team/scripted", "HF_TASK": "text-generation"}
    with Server(env=hub | toolkit | {"HF_TRUST_REMOTE_CODE": "true"}) as server:
        assert server.post({"inputs": "Hi"}).json() == "scripted"
