"""Recurrent state: how it is budgeted, and what the proof makes of a fault in it."""

import pytest

from rollserve.backends.native.state_spans import StateTracker
from rollserve.engine.runner import RECURRENT
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.cpu.ops import CpuRecurrent
from tests.support import tiny
from tests.support.crowd import rungs
from tests.support.proving import engine_for, info_for
from tests.support.stepping import make_ops, native_runner


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_a_state_that_is_restored_wrongly_is_caught(family, tmp_path, monkeypatch):
    span_of = StateTracker._span

    def forgetful(self, chunk, row):
        span = span_of(self, chunk, row)
        return span if chunk.state.restore_from is None else span._replace(source=-1)

    monkeypatch.setattr(StateTracker, "_span", forgetful)
    info = info_for(tiny.save(family, tmp_path))
    assert rungs(info)[:2] == ["native tuned failed batching", "native torch failed batching"]


def test_a_kernel_that_forgets_accepted_drafts_is_caught(tmp_path, monkeypatch):
    call = CpuRecurrent.__call__

    def forgetful(self, x, spans):
        spans[:, 4] = 0
        return call(self, x, spans)

    monkeypatch.setattr(CpuRecurrent, "__call__", forgetful)
    info = info_for(tiny.save("qwen3_5", tmp_path))
    assert rungs(info) == ["native tuned failed kernels", "native torch passed"]


def test_states_get_up_to_half_of_the_caches_memory(tmp_path):
    with engine_for(tiny.save("qwen3_5", tmp_path), kv_cache_memory_bytes=2**21) as (started, info):
        slots, slot_bytes = (
            started.runner.cache_groups[-1],
            started.runner.bytes_per_block[RECURRENT],
        )
    assert slots == (2 * started.report.max_batch_size, RECURRENT)
    assert 2**20 - 2 * slot_bytes < slots.num_blocks * slot_bytes <= 2**20
    assert info["memory"]["kv_cache"] <= 2**21


def test_the_slice_of_a_deep_hybrid_has_one_block_of_each_kind_and_the_last(tmp_path):
    info = info_for(
        tiny.save(
            "nemotron_h", tmp_path, hybrid_override_pattern="M-M-M-M*-M", num_hidden_layers=10
        )
    )
    (check,) = (check for check in info["rungs"][0]["checks"] if check["step"] == "reference")
    assert (check["detail"][:8], check["result"]) == ("4 layers", "passed")


def test_a_model_without_attention_is_declined(tmp_path):
    folder = tiny.save("nemotron_h", tmp_path, hybrid_override_pattern="M-M-")
    with pytest.raises(UnsupportedModelError, match="no attention layer"):
        native_runner(folder, make_ops())
