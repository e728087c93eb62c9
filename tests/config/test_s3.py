import random
import tarfile
from unittest import mock

import flask
import pytest
from moto.s3.exceptions import AccessDeniedByLock
from moto.s3.models import S3Backend, s3_backends

from rollserve.artifacts.locate import Deployment
from rollserve.artifacts.s3 import download
from rollserve.errors import StartupError
from tests.support import tiny
from tests.support.aws import BUCKET
from tests.support.server import Server, model_folder


@pytest.fixture(autouse=True)
def _pointed_at_moto(aws, monkeypatch):
    for name, value in aws.env.items():
        monkeypatch.setenv(name, value)


def put(objects):
    for key, data in objects.items():
        s3_backends["123456789012"]["aws"].put_object(BUCKET, key, data)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def on_get(action):
    """Calls action(key) whenever the server looks an object up."""
    get = S3Backend.get_object

    def watched(backend, bucket, key, *arguments, **options):
        action(key)
        return get(backend, bucket, key, *arguments, **options)

    return mock.patch.object(S3Backend, "get_object", watched)


def test_a_prefix_over_many_pages_and_not_its_siblings(monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")
    wanted = {f"deep/é {n}+.txt": b"%d" % n for n in range(12)}
    wanted |= {"empty": b"", "in-parts": random.Random(0).randbytes(9 << 20)}
    put({f"v1/{name}": data for name, data in wanted.items()})
    put({"v1/": b"", "v1/deep": b"", "v1-old/stale": b"x", "v10": b"x"})
    folder = download(f"s3://{BUCKET}/v1")
    assert contents(folder) == wanted
    with on_get(fetched := mock.Mock()):
        assert download(f"s3://{BUCKET}/v1/") == folder
    fetched.assert_not_called()


def test_of_gguf_files_only_the_named_one_is_fetched_with_all_its_parts():
    wanted = {f"m-Q8_0-0000{number}-of-00002.gguf": b"%d" % number for number in (1, 2)}
    put({f"ggufs/{name}": data for name, data in (wanted | {"m-Q4_0.gguf": b"x"}).items()})
    deployment = Deployment.locate(f"s3://{BUCKET}/ggufs/m-Q8_0-00001-of-00002.gguf", {})
    assert contents(deployment.model_dir) == wanted


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_REGION": "eu-south-1"},
        {"SAGEMAKER_REGION": "eu-south-1"},
        {"AWS_REGION": "eu-south-1", "AWS_DEFAULT_REGION": "us-west-2"},
        {"AWS_REGION": "", "AWS_DEFAULT_REGION": "eu-south-1", "SAGEMAKER_REGION": "us-west-2"},
    ],
)
def test_requests_are_signed_for_the_region_in_the_environment(variables, monkeypatch, tmp_path):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "SAGEMAKER_REGION", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables | {"AWS_CONFIG_FILE": str(tmp_path / "none")}).items():
        monkeypatch.setenv(name, value)
    put({"m/a": b"a"})
    regions = set()
    with on_get(lambda _: regions.add(flask.request.headers["Authorization"].split("/")[2])):
        download(f"s3://{BUCKET}/m")
    assert regions == {"eu-south-1"}


def test_a_changed_object_is_fetched_again():
    for version in (b"one", b"two"):
        put({"m/weights": version})
        assert contents(download(f"s3://{BUCKET}/m")) == {"weights": version}


def test_half_a_download_is_never_taken_for_the_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path))
    put({"m/a": b"a", "m/b": b"b"})

    def deny(key):
        if key == "m/b":
            raise AccessDeniedByLock

    with on_get(deny), pytest.raises(StartupError, match="Allow s3:GetObject"):
        download(f"s3://{BUCKET}/m")
    (partial,) = tmp_path.rglob("*.partial")
    (partial / "b.1a2B3c4D").write_text("what a killed download leaves")
    assert contents(download(f"s3://{BUCKET}/m")) == {"a": b"a", "b": b"b"}


def test_a_passing_fault_is_retried():
    put({"m/a": b"a"})
    with on_get(faults := mock.Mock(side_effect=[RuntimeError, *[None] * 9])):
        assert contents(download(f"s3://{BUCKET}/m")) == {"a": b"a"}
    assert faults.call_count > 1


def test_an_upload_in_progress_is_noticed():
    put({"m/a": b"a"})
    with on_get(lambda _: put({"m/b": b"b"})), pytest.raises(StartupError, match="changed during"):
        download(f"s3://{BUCKET}/m")


@pytest.mark.parametrize(
    ("place", "reason"),
    [
        ("nowhere/m", "no such bucket"),
        (f"{BUCKET}/none.tar.gz", "no such bucket or object"),
        (f"{BUCKET}/none", "nothing is under that prefix"),
        (f"{BUCKET}/evil", "reaches outside the prefix"),
        (f"{BUCKET}/cut.tar.gz", "not a whole tar archive"),
        ("", "Invalid bucket name"),
    ],
)
def test_sources_that_cannot_be_fetched(place, reason):
    put({"evil/../../x": b"x", "cut.tar.gz": b"\x1f\x8b\x08"})
    for _ in range(2):
        with pytest.raises(StartupError, match=reason):
            download(f"s3://{place}")


@pytest.mark.parametrize("key", ["option.model_id", "option.s3url"])
def test_a_handler_sees_the_local_path(tmp_path, key):
    put({"m/config.json": b"{}"})
    deployment = Deployment.locate(str(model_folder(tmp_path, f"{key}=s3://{BUCKET}/m")), {})
    seen = deployment.configuration.values()[key.removeprefix("option.")]
    assert seen == deployment.settings.model_id == str(download(f"s3://{BUCKET}/m"))


def test_an_archive_named_by_the_environment_is_served_with_its_own_settings(
    aws, tiny_llama, tmp_path
):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tiny_llama, "nested")
        settings = model_folder(tmp_path, "option.max_model_len=77") / "serving.properties"
        archive.add(settings, "nested/serving.properties")
    put({"job/model.tar.gz": (tmp_path / "model.tar.gz").read_bytes()})
    with Server(env={"HF_MODEL_ID": f"s3://{BUCKET}/job/model.tar.gz"}) as server:
        assert server.info["max_model_len"] == 77
        assert server.generate("Gulls")["generated_text"] == tiny.Oracle(tiny_llama).text(
            "Gulls", 30
        )
