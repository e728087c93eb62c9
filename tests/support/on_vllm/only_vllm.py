"""Makes vLLM's CPU build the one candidate, with the settings that exact comparisons need."""

import json
import os
import resource
import signal
import time
from dataclasses import replace
from pathlib import Path

from rollserve.backends.vllm import environment
from rollserve.config import vllm
from rollserve.dispatch import start
from rollserve.proof.backends.vllm import VllmBackend

_spies = []


def install():
    candidates, create = start.generation_candidates, VllmBackend.__init__

    def with_test_settings(self, context):
        others = {"block_size": "32"}
        if os.getenv("SABOTAGE") or _spies:
            others["logits_processors"] = "vllm_faults:Faults"
        if longest := context.settings.max_model_len:  # which some tests raise
            others["hf_overrides"] = json.dumps({"max_position_embeddings": longest})
        settings = {
            "dtype": "fp32",
            "enforce_eager": True,
            "kv_cache_memory_bytes": 64 << 20,
            "max_rolling_batch_size": context.settings.max_rolling_batch_size,
            "tensor_parallel_degree": int(os.getenv("ON_VLLM")),
            "others": others | context.settings.others,
        }
        create(self, replace(context, settings=context.settings.model_copy(update=settings)))

    vllm.visible_gpus = lambda: ["0"]
    start.generation_candidates = lambda *given: (
        attempt for attempt in candidates(*given) if attempt.backend == "vllm"
    )
    VllmBackend.__init__ = with_test_settings


def spy(stats):
    """Counts steps and the largest batch, and slows steps while that is under `hold_for`."""
    environment.prepare()
    from rollserve.backends.vllm.engine import VllmEngine

    take, slow = VllmEngine._take, Path("slow")

    def counting(self, step):
        stats["steps"] += bool(step.outputs)
        stats["largest"] = max(stats["largest"], len(step.outputs))
        if stats["largest"] < stats["hold_for"]:
            slow.touch()
        else:
            slow.unlink(missing_ok=True)
        take(self, step)

    VllmEngine._take = counting
    _spies.append(stats)


def sabotage():
    """Honours the files `gate` and `fuse`, as `saboteur/sitecustomize.py` does."""
    prove, gate, fuse, steps = VllmBackend.prove, Path("gate"), Path("fuse"), []

    def proved_and_sabotaged(self, proof):
        proved = prove(self, proof)
        engine = proved.runner
        fill, take = engine._fill_places, engine._take

        def gated():
            if gate.exists():
                if len(engine._live) < int(gate.read_text()):
                    return
                gate.unlink()
            fill()

        def fused(step):
            if fuse.exists() and step.outputs:
                if len(steps) == 12:
                    fuse.unlink()
                    time.sleep(0.3)  # for what has been generated to reach its clients
                    os.kill(os.getpid(), signal.SIGKILL)
                steps.append(step)
            take(step)

        engine._fill_places, engine._take = gated, fused
        return proved

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    VllmBackend.prove = proved_and_sabotaged
