"""Graphs, overlapped steps and sampling, on a device that punishes early reads and stale memory."""

import gc
import weakref

import pytest
import torch

from rollserve.backends.native.device_sampling import DeviceSamplingRunner
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.graphs import StepLimits
from rollserve.backends.native.model import Model
from rollserve.backends.native.weights import Weights
from rollserve.engine.loop import RollingEngine
from rollserve.engine.types import Request, SamplingParams
from rollserve.kernels.stream import Stream
from rollserve.kernels.triton.ops import TritonOps
from rollserve.weights.checkpoint import Checkpoint
from tests.gpu.conftest import DEVICE, ON_GPU
from tests.gpu.late_device import DeviceFault, LateDevice
from tests.support import tiny
from tests.support.stepping import allocate, make_ops, native_runner, random_prompts, replies

pytestmark = pytest.mark.skipif(ON_GPU, reason="there is a real one")


@pytest.fixture
def device(monkeypatch):
    return LateDevice(monkeypatch)


def graphed_runner(folder, device, limits):
    checkpoint = Checkpoint(folder)
    spec = spec_of(checkpoint.config)
    model = Model(spec, Weights(checkpoint, spec), TritonOps(DEVICE), limits.max_model_len)
    runner = DeviceSamplingRunner(model, limits)
    with device:
        allocate(runner, 16)
    return runner


def test_the_engine_gives_the_hosts_replies(tmp_path, monkeypatch):
    folder = tiny.save("gemma2", tmp_path)  # which has two kinds of cache
    samplings = [SamplingParams(), SamplingParams(1, top_p=0.9, seed=0, frequency_penalty=2)]
    prompts = random_prompts([15, 3, 9], tiny.VOCAB_SIZE)
    requests = [Request(p, 6 - i, samplings[i % 2], top_logprobs=i) for i, p in enumerate(prompts)]
    expected = replies(native_runner(folder, make_ops("torch")), requests, 16, 3, 20)

    device, work = LateDevice(monkeypatch), RollingEngine._work
    runner = graphed_runner(folder, device, StepLimits(3, 16, 32))
    gc.collect()

    def work_on_device(engine):
        with device:
            work(engine)

    monkeypatch.setattr(RollingEngine, "_work", work_on_device)
    assert replies(runner, requests, 16, 3, 20) == expected
    assert device.num_replays >= 5
    assert sum(map(bool, device.backlogs)) >= 5, "the next step is launched before each wait"


def test_graphs_go_as_soon_as_their_runner_does(tiny_llama, device):
    gc.disable()
    try:
        graphs = weakref.ref(graphed_runner(tiny_llama, device, StepLimits(1, 1, 16)).graphs)
        assert graphs() is None
    finally:
        gc.enable()


def test_older_graphs_may_be_collected_at_any_time(device):
    stream, total = Stream.of(DEVICE), torch.zeros(1)

    def count_and_allocate():
        total.add_(1)
        _ = [[] for _ in range(200_000)]  # which would set the collector off

    with device:
        kept, garbage = stream.capture([count_and_allocate]), stream.capture([count_and_allocate])
        garbage.append(garbage)
        del garbage
        (replay,) = stream.capture([count_and_allocate])
        del kept
        replay()
        assert stream.download(total)()[0] == 4  # three warm-ups and the replay
    assert not device.was_capture_spoiled


def test_results_are_poison_until_they_are_awaited(device):
    with device:
        doubled = Stream.of(DEVICE).upload([1.0], torch.float32) * 2
        wait = Stream.of(DEVICE).download(doubled)
    assert doubled.isnan()
    assert wait()[0] == 2


@pytest.mark.parametrize("fault", ["freed", "host wait", "upload", "destroyed"])
def test_the_device_catches(device, fault):
    stream, held = Stream.of(DEVICE), [torch.ones(4)]
    functions = {
        "host wait": lambda: held[0].sum().item(),
        "upload": lambda: stream.upload([1], torch.int32),
    }

    def capture_and_replay():
        replays = stream.capture([functions.get(fault, lambda: held[0] + 1)] * 2)
        (held if fault == "freed" else replays).pop()
        replays[0]()

    with device, pytest.raises(DeviceFault, match=fault):
        capture_and_replay()
