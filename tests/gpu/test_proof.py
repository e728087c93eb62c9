"""Start-up on the Triton kernels in 16 bits, under the interpreter. test_engine.py has a GPU's."""

import pytest
import torch

from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.hardware import Hardware
from rollserve.proof.gpu import run_largest_step
from tests.gpu.conftest import DEVICE, ON_GPU
from tests.support import tiny
from tests.support.proving import engine_for


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_every_step_of_the_proof_passes(tiny_llama, monkeypatch):
    hardware = Hardware(TorchOps(DEVICE, torch.float16), "triton", 1, torch.float16)
    monkeypatch.setattr(Hardware, "detect", lambda *_: hardware)
    sizes = {"max_rolling_batch_size": 2, "max_rolling_batch_prefill_tokens": 16}
    with engine_for(tiny_llama, fallback=False, max_model_len=12, **sizes) as (started, info):
        (attempt,) = info["rungs"]
    assert (attempt["kernels"], attempt["result"]) == ("triton", "passed")
    details = " ".join(check["detail"] for check in attempt["checks"])
    assert "KL divergence in 16 bits" in details
    assert "CUDA graphs against eager steps" in details
    run_largest_step(started.runner, 1, started.runner.graphed, tiny.VOCAB_SIZE)
