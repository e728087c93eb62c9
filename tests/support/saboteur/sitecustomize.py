"""Plants faults in a worker that has no handler of its own. Python runs it, from PYTHONPATH.

A prompt that begins with `!kill`, `!hang`, `!raise`, `!oom` or `!nan` does that to the step of its
fourth token; and `!break` fails that step and every later one. A file `gate` in the model folder
holds the engine until it has as many sequences as the file says. With a file `fuse`, it then
takes a dozen steps and is killed. With STEP_LOG set, that file gets a line for each step: the
requests that the engine had, and the request of each row that it computed.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def sabotage():
    from rollserve.backends.native.runner import NativeRunner
    from rollserve.engine.loop import RollingEngine

    admit, step, run = RollingEngine._admit, RollingEngine._step, NativeRunner.run
    faults, gate, fuse, state = {}, Path("gate"), Path("fuse"), {"steps": 0, "broken": False}

    def noting(self, request, compiled):
        word = self._model.tokenizer.decode(request.prompt[1:12]).partition(" ")[0]
        if word.startswith("!"):
            faults[request.id] = word
        admit(self, request, compiled)

    def fused(self):
        if gate.exists():
            if len(self._live) < int(gate.read_text()):
                return time.sleep(0.005)
            gate.unlink()
        if fuse.exists():
            if state["steps"] == 12:
                fuse.unlink()
                time.sleep(0.3)  # for what has been generated to reach its clients
                os.kill(os.getpid(), signal.SIGKILL)
            state["steps"] += 1
        time.sleep(float(os.getenv("STEP_SECONDS", 0)))
        return step(self)

    def faulty(self, plan):
        due = [c.end > c.prompt_length + 2 and faults.get(c.sequence_id) for c in plan]
        state["broken"] |= "!break" in due
        if "!kill" in due:
            os.abort()
        if "!hang" in due:
            time.sleep(600)
        if "!oom" in due:
            raise MemoryError("planted")
        if "!raise" in due or state["broken"]:
            raise RuntimeError("planted")
        logits, row = run(self, plan), 0
        for chunk, fault in zip(plan, due, strict=True):
            if fault == "!nan":
                logits[row : row + chunk.num_logits] = float("nan")
            row += chunk.num_logits
        return logits

    RollingEngine._admit, RollingEngine._step, NativeRunner.run = noting, fused, faulty


def log_steps(path):
    from rollserve.engine.loop import RollingEngine
    from rollserve.engine.task_batcher import TaskBatcher

    schedule, compute = RollingEngine._schedule, TaskBatcher._compute

    def write(present, rows):
        with path.open("a") as log:
            print(json.dumps([list(present), rows]), file=log)

    def scheduling(self):
        plan, groups = schedule(self), {i: live.request.group for i, live in self._live.items()}
        write(set(groups.values()), [groups[chunk.sequence_id] for chunk in plan])
        return plan

    def computing(self, step):
        write(self._waiting, [request.group for request, _ in step])
        time.sleep(float(os.getenv("STEP_SECONDS", 0)))
        compute(self, step)

    RollingEngine._schedule, TaskBatcher._compute = scheduling, computing


if any("rollserve.worker.main" in argument for argument in sys.orig_argv):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sabotage()
    if os.getenv("STEP_LOG"):
        log_steps(Path(os.environ["STEP_LOG"]))
