"""A crowd of staggered requests, whose replies must be those that an oracle gives each alone."""

import textwrap

from tests.support.server import at_once, model_folder
from tests.support.tiny import TEXT

# Lengths differ, so that requests join and leave a running batch.
JOBS = [(TEXT[:150], 24), ("A", 9), (TEXT[:70], 30), (TEXT[90:110], 14), (TEXT[40:160], 5)]

# Slows each step, so that tiny models overlap as real ones do, and notes the largest batch.
SPY = """
import sys
import time
from djl_python import Output, huggingface
from rollserve.engine.scheduler import Scheduler

largest, schedule = [0], Scheduler.schedule

def slowly(self, *budget):
    time.sleep(0.004)
    plan = schedule(self, *budget)
    largest[0] = max(largest[0], len(plan))
    return plan

def watch_vllm(engine):
    take = engine._take

    def counting(self, step):
        largest[0] = max(largest[0], len(step.outputs))
        take(self, step)

    engine._take = counting

def handle(inputs):
    if not inputs.is_empty() and inputs.get_as_json() == "largest batch":
        return Output().add(largest[0])
    output = huggingface.handle(inputs)
    Scheduler.schedule = slowly  # only after the proof, whose batches must not count
    if inputs.is_empty() and (module := sys.modules.get("rollserve.backends.vllm.engine")):
        watch_vllm(module.VllmEngine)
    return output
"""


def watched_folder(folder, properties="", fault=""):
    """`fault` is code that runs in the worker before the model loads."""
    properties = f"option.max_rolling_batch_prefill_tokens=48\n{textwrap.dedent(properties)}"
    return model_folder(folder, properties, textwrap.dedent(fault) + SPY)


def assert_answers_as(server, oracle, stagger=0.0):
    """Every other request is streamed."""

    def ask(index):
        prompt, count = JOBS[index]
        if index % 2:
            return "".join(r["token"]["text"] for r in server.stream(prompt, max_new_tokens=count))
        return server.generate(prompt, max_new_tokens=count)["generated_text"]

    replies = at_once(ask, range(len(JOBS)), stagger)
    assert replies == [oracle.text(prompt, count) for prompt, count in JOBS]


def assert_serves_a_crowd(server, oracle):
    """Of a server whose folder is watched."""
    assert_answers_as(server, oracle, stagger=0.01)
    assert server.post("largest batch").json() > 1


def rungs(info):
    """Such as "native tuned failed reference", from `/info` or a report."""
    return [
        " ".join(
            [
                attempt["backend"] if attempt["backend"] == "native" else attempt["batching"],
                "torch" if attempt["kernels"] == "torch" else "tuned",
                attempt["result"],
                *([] if attempt["result"] == "passed" else [attempt["step"]]),
            ]
        )
        for attempt in info["rungs"]
    ]
