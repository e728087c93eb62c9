"""The runner for GPUs, here on the CPU kernels: its replies must be those of the plain loop."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rollserve.backends.native.device_sampling import DeviceSamplingRunner
from rollserve.engine.host_sampling import HostStep, sample_rows_in_numpy
from rollserve.engine.runner import PENDING, SampleExtras, SampleParams
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.types import Grammar, Request, SamplingParams
from tests.support import tiny
from tests.support.stepping import allocate, make_ops, native_runner, random_prompts, replies


def sample_in_numpy(logits, adjusted, columns):
    """Does what the Triton kernel does, by its reference."""
    found = []
    for row, adjusted_row, *params, typical_p, token_id in columns.tolist():
        params[1] = int(params[1])
        scores = adjusted[int(adjusted_row)].numpy() if adjusted_row >= 0 else None
        adjustment = None if scores is None else SimpleNamespace(apply=lambda _, s=scores: s)
        extras = SampleExtras(adjustment, typical_p, 0, None if token_id < 0 else int(token_id))
        step = HostStep(logits.numpy(), sample_rows_in_numpy)
        found += step.sample([int(row)], [SampleParams(*params)], {0: extras})()
    return torch.tensor([t for t, _ in found], dtype=torch.int32), torch.tensor(
        [p for _, p in found]
    )


def crowd(seed):
    """They end by length, by EOS and by a string; some share a prefix; some have penalties."""
    rng = random.Random(seed)
    prompts = random_prompts([rng.randint(1, 40) for _ in range(6)], tiny.VOCAB_SIZE, seed)
    return [
        Request(
            rng.choice(prompts),
            rng.randint(1, 40),
            SamplingParams(
                rng.choice([0, 0, 1]),
                repetition_penalty=rng.choice([1, 1, 1.3]),
                presence_penalty=rng.choice([0, 0, 2]),
                logit_bias=rng.choice([{}, {}, {40: 4}]),
                typical_p=rng.choice([1, 1, 0.5]),
                seed=index,
            ),
            min_new_tokens=rng.choice([0, 0, 0, 2]),
            eos_token_ids=frozenset(range(1, 12)),
            stop_strings=["e", "ow"] if index % 4 == 0 else (),
            prompt_logprobs=index == 5,
            grammar=Grammar("start: /[a-h ]{20}/") if index == 7 else None,
        )
        for index in range(16)
    ]


def host_and_device_runners(folder):
    on_host = native_runner(folder, make_ops())
    on_device = DeviceSamplingRunner(native_runner(folder, make_ops())._model)
    on_device.ops.sample = sample_in_numpy
    allocate(on_device)
    return on_host, on_device


@pytest.fixture
def runners(tiny_llama):
    return host_and_device_runners(tiny_llama)


@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_outgrow_the_trained_length_in_flight(tmp_path, seed):
    folder = tiny.save("phi3-long", tmp_path, original_max_position_embeddings=32)
    on_host, on_device = host_and_device_runners(folder)
    assert on_device.long_rope_after == 32
    assert replies(on_device, crowd(seed), 256) == replies(on_host, crowd(seed), 256)


@pytest.mark.parametrize("num_blocks", [256, 7], ids=["roomy", "preempting"])
def test_overlapped_steps_give_the_same_replies(runners, num_blocks):
    on_host, on_device = runners
    submit, ahead = on_device.submit, []
    on_device.submit = lambda plan: (
        ahead.extend(c for c in plan if PENDING in c.token_ids) or submit(plan)
    )
    for seed in range(6):
        expected = replies(on_host, crowd(seed), 256)
        assert replies(on_device, crowd(seed), num_blocks) == expected
    assert len(ahead) > 200


def test_drafts_are_checked_on_the_device(runners):
    on_host, on_device = runners
    sampling = SamplingParams(logit_bias={40: 100, 41: 100}, frequency_penalty=2)  # 40, 41, 40...
    requests, submit, plans = [Request([5], 60, sampling), *crowd(0)[:2]], on_device.submit, []
    on_device.submit = lambda plan: plans.append(plan) or submit(plan)
    found = replies(on_device, requests, 256, speculator=Speculator(4))
    assert found == replies(on_host, requests, 256)
    assert len(plans) < 55


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_fault_with_a_step_in_flight_is_one_requests_alone(runners, fault):
    on_host, on_device = runners
    requests, launch = [replace(r, prompt_logprobs=False) for r in crowd(0)[:3]], on_device.launch
    expected = replies(on_host, requests, 256)

    def faulty(plan, *rest):
        doomed = [i for i, c in enumerate(plan) if c.sequence_id == "bad" and c.end > 5]
        if doomed and fault == "raises":
            raise RuntimeError("a broken step")
        logits = launch(plan, *rest)
        logits[[sum(c.num_logits for c in plan[:i]) for i in doomed]] = torch.nan
        return logits

    on_device.launch = faulty
    bad, *others = replies(
        on_device, [Request([5], 30, SamplingParams(1), id="bad"), *requests], 256
    )
    assert ("a broken step" if fault == "raises" else "NaN") in bad
    assert others == expected
