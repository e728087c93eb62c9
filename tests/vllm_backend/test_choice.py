"""Where vLLM comes among the candidates, with a made-up GPU and a made-up installation."""

from types import SimpleNamespace

import pytest

from rollserve.config.settings import Settings
from rollserve.config.sources import Configuration
from rollserve.dispatch.candidates import generation_candidates
from rollserve.report import Report


@pytest.fixture
def host(monkeypatch):
    def install(has_gpu):
        monkeypatch.setattr("rollserve.config.vllm.find_spec", lambda name: object())
        monkeypatch.setattr("rollserve.config.vllm.visible_gpus", lambda: ["0"] * has_gpu)

    return install


@pytest.mark.parametrize(
    ("has_gpu", "given", "expected"),
    [
        (True, {}, ["vllm", "native", "transformers"]),
        (True, {"rolling_batch": "lmi-dist"}, ["vllm", "native", "transformers"]),
        (True, {"rolling_batch": "trtllm"}, ["vllm", "native", "transformers"]),
        (True, {"quantize": "awq"}, ["vllm", "native", "transformers"]),
        (True, {"quantize": "int8"}, ["native", "vllm", "transformers"]),
        (True, {"rolling_batch": "native"}, ["native", "transformers"]),
        (True, {"rolling_batch": "scheduler"}, ["transformers"]),
        (False, {}, ["native", "transformers"]),
        (False, {"rolling_batch": "vllm"}, ["vllm", "native", "transformers"]),
    ],
)
def test_the_order_of_backends(host, has_gpu, given, expected):
    host(has_gpu)
    context = SimpleNamespace(
        settings=Settings.parse(given),
        hardware=SimpleNamespace(tuned="triton" if has_gpu else "avx2"),
        checkpoint=SimpleNamespace(config={"model_type": "llama"}),
        report=Report("model"),
        wants_images=False,
    )
    assert list(dict.fromkeys(a.backend for a in generation_candidates(context))) == expected


@pytest.mark.parametrize("has_gpu", [True, False])
def test_the_front_warns_of_vllms_arguments_only_if_vllm_will_not_be_tried(host, has_gpu):
    host(has_gpu)
    warnings = Configuration.gather(None, {"OPTION_KV_CACHE_DTYPE": "fp8"}).warnings()
    assert len(warnings) == (0 if has_gpu else 1)
