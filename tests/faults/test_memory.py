"""A worker whose allocations really fail."""

import resource

import psutil
import pytest

from tests.support import tiny
from tests.support.server import Server, at_once, model_folder


@pytest.mark.own_engine
@pytest.mark.parametrize("backend", ["native", "scheduler"])
def test_steps_shrink_until_they_fit_and_the_replies_are_the_same(backend, tmp_path):
    # A prompt's MLP activations are then 75 MB or more.
    tiny.save("llama", tmp_path, intermediate_size=32768, max_position_embeddings=1024)
    properties = f"option.rolling_batch={backend}\noption.max_rolling_batch_prefill_tokens=2048"
    prompts, oracle = [6 * tiny.TEXT, 6 * tiny.TEXT[1:]], tiny.Oracle(tmp_path)
    with Server(model_folder(tmp_path, properties)) as server:
        at_once(server.generate, "abcdefgh")  # so that it has its threads' stacks
        worker = psutil.Process(server.worker_pid)
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + (60 << 20),) * 2)
        replies = at_once(lambda prompt: server.generate(prompt, max_new_tokens=5), prompts)
        assert [r["generated_text"] for r in replies] == [oracle.text(p, 5) for p in prompts]
        assert "Steps are cut" in server.log
        assert server.metric("worker_restarts_total") == 0
