"""The proof catches each fault, and the server then answers correctly from a fallback."""

import os
import signal

import pytest

from tests.support import remote, tiny
from tests.support.crowd import assert_serves_a_crowd, rungs, watched_folder
from tests.support.server import Server, refusal

pytestmark = pytest.mark.own_engine

WRONG_ROTARY_BASE = """
    from rollserve.backends.native.layers.positions import Rope
    periods = Rope.periods
    Rope.periods = lambda self, base=None: periods(self, 2 * self.base)
"""
DROPPED_BIAS = """
    from rollserve.backends.native.weights import Weights
    from dataclasses import replace
    read = Weights.read_linear
    Weights.read_linear = lambda self, block, spec: read(
        self, block, replace(spec, bias=False) if "o_proj" in spec.parts[0].module else spec
    )
"""
MIXED_BLOCKS = """
    from msgspec.structs import replace
    from rollserve.backends.native.runner import NativeRunner
    run = NativeRunner.run

    def mixed(self, plan):
        first = plan[0].block_tables[0][0]
        tables = ([[first, *chunk.block_tables[0][1:]]] for chunk in plan)
        return run(self, [replace(chunk, block_tables=next(tables)) for chunk in plan])

    NativeRunner.run = mixed
"""
MIXED_ROWS = """
    from rollserve.backends.transformers.layout import Layout
    merge = Layout.merge
    Layout.merge = lambda self, parts, sizes: merge(self, parts[::-1], sizes)
    from rollserve.backends.transformers.paged_runner import PagedRunner
    run = PagedRunner.run
    PagedRunner.run = lambda self, plan: run(self, plan)[::-1]
"""
IN_A_KERNEL = """
    import os, signal
    from rollserve.kernels.cpu.ops import PagedAttention
    PagedAttention.__call__ = lambda *_: {}
"""
RAISES = IN_A_KERNEL.format("1 / 0")
KILLS = IN_A_KERNEL.format("os.kill(os.getpid(), signal.SIGILL)")


def both_native_candidates_fail(step):
    return [f"native tuned failed {step}", f"native torch failed {step}", "paged tuned passed"]


@pytest.mark.parametrize(
    ("fault", "properties", "expected"),
    [
        pytest.param(
            WRONG_ROTARY_BASE, "", both_native_candidates_fail("reference"), id="rotary base"
        ),
        pytest.param(DROPPED_BIAS, "", both_native_candidates_fail("reference"), id="dropped bias"),
        pytest.param(MIXED_BLOCKS, "", both_native_candidates_fail("batching"), id="mixed blocks"),
        pytest.param(
            MIXED_ROWS,
            "option.rolling_batch=scheduler",
            [
                "paged tuned failed batching",
                "merged tuned failed batching",
                "one by one tuned passed",
            ],
            id="mixed rows",
        ),
        pytest.param(
            RAISES, "", ["native tuned failed kernels", "native torch passed"], id="raises"
        ),
    ],
)
def test_a_planted_fault(tmp_path, fault, properties, expected):
    folder = tiny.save("llama-biased", tmp_path)
    with Server(watched_folder(folder, properties, fault)) as server:
        assert rungs(server.info) == expected
        for attempt in server.info["rungs"][:-1]:
            assert attempt["reason"] in server.log
            assert "ZeroDivisionError" in attempt["reason"] or attempt["error"] > 0.01
        assert server.metric("fallbacks") == len(expected) - 1
        assert_serves_a_crowd(server, tiny.Oracle(folder))


def test_a_kernel_that_kills_the_worker_is_never_tried_again(tmp_path):
    folder = tiny.save("llama", tmp_path)
    expected = ["native tuned crashed kernels", "native torch passed"]
    with Server(watched_folder(folder, fault=KILLS)) as server:
        assert (rungs(server.info), server.info["kernels"]) == (expected, "torch")
        assert "SIGILL" in server.info["rungs"][0]["reason"]
        os.kill(server.worker_pid, signal.SIGKILL)
        server.wait_for_log("has taken over")
        assert rungs(server.info) == expected
        assert server.log.count("is loading the model") == 3
        assert_serves_a_crowd(server, tiny.Oracle(folder))


def test_remote_code_edited_to_differ_from_its_family_is_what_serves(tmp_path, monkeypatch):
    folder = remote.save("rw-7b", tmp_path)
    code = folder / "modelling_rw.py"
    code.write_text(code.read_text().replace("ROTARY_BASE = 10000", "ROTARY_BASE = 300"))
    monkeypatch.setattr("tests.support.remote.modelling_rw.ROTARY_BASE", 300)
    with Server(watched_folder(folder, "option.trust_remote_code=true")) as server:
        assert rungs(server.info)[:2] == both_native_candidates_fail("reference")[:2]
        assert "own modelling_rw.RWForCausalLM" in server.info["rungs"][0]["reason"]
        assert server.info["rungs"][0]["checks"][-1]["own_code"]
        assert_serves_a_crowd(server, remote.Oracle(folder))


def test_own_code_that_kills_the_worker_costs_nothing_but_itself(tmp_path):
    folder = remote.save("rw-7b", tmp_path)
    (folder / "modelling_rw.py").write_text("import os\nos.abort()")
    with Server(watched_folder(folder, "option.trust_remote_code=true")) as server:
        assert rungs(server.info) == ["native tuned crashed own code", "native tuned passed"]
        assert "killed a worker" in server.info["warnings"][0]


def test_without_fallback_a_failure_stops_start_up(tmp_path):
    folder = watched_folder(tiny.save("llama", tmp_path), "option.fallback=false", RAISES)
    error = refusal(folder).rpartition("Error: Cannot serve")[2]
    assert "ZeroDivisionError" in error
    assert "option.fallback=false forbids" in error


def test_a_worker_killed_for_memory_does_not_fall_back(tmp_path):
    fault = IN_A_KERNEL.format("os.kill(os.getpid(), signal.SIGKILL)")
    log = refusal(watched_folder(tiny.save("llama", tmp_path), fault=fault))
    assert "for want of memory" in log
    assert log.count("is loading the model") == 1


def test_the_flag_keeps_the_kernels_from_ever_being_called(tmp_path):
    folder = watched_folder(tiny.save("llama", tmp_path), fault=KILLS)
    with Server(folder, "--disable-custom-kernels") as server:
        assert rungs(server.info) == ["native torch passed"]
        assert_serves_a_crowd(server, tiny.Oracle(folder))
