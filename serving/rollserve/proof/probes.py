"""The proof's fixed requests, and a driver that puts them through a runner as the engine would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice

import numpy as np

from rollserve.backends.transformers.forward import Forward
from rollserve.engine.runner import Logits, Runner, StepPlan
from rollserve.engine.scheduler import Scheduler, SchedulerConfig

# Real text, since a model in 16 bits is far less steady on random tokens.
TEXT = (
    "The night train reached the coast a little after six, and the passengers who had slept badly "
    "were the first onto the platform. Two porters loaded 14 crates of oranges into a van, while a "
    "girl in a green coat asked which road led down to the harbour. Nobody seemed to know."
)


@dataclass(frozen=True)
class Probe:
    """A request with a fixed reply, so that two runs stay comparable however they round."""

    prompt: list[int]
    reply: list[int]
    arrives: int = 0  # the step at which it joins the batch
    adapter: bytes = b""  # the digest of its LoRA weights, if it has any

    @property
    def num_rows(self) -> int:
        return len(self.reply) + 1

    def next_token(self, rows: Sequence[Logits]) -> int:
        """Returns the token to decode next, given the rows of logits so far."""
        return self.reply[len(rows) - 1]


def make_probes(token_ids: Sequence[int], max_model_len: int) -> list[Probe]:
    """Returns four probes, longest first, that join, leave and share a prefix as requests do."""

    def probe(start: int, prompt_length: int, reply_length: int, arrives: int) -> Probe:
        total = min(prompt_length + reply_length, max_model_len - 1)
        tokens = list(islice(cycle(token_ids), start, start + total))
        cut = max(1, total - reply_length)
        return Probe(tokens[:cut], tokens[cut:], arrives)

    return [
        probe(0, 37, 4, arrives=0),
        probe(40, 2, 2, arrives=1),  # leaves early
        probe(0, 19, 2, arrives=2),  # begins like the first, for a whole block
        probe(45, 9, 5, arrives=3),  # joins as the others generate, and outlives them
    ]


def uncached_logits(forward: Forward, probe: Probe) -> Logits:
    """Returns a probe's logits from one plain pass of a model, with no cache and no batch."""
    source, target = forward.split(probe.prompt + probe.reply, len(probe.prompt))
    return forward.uncached(source, target, probe.num_rows).float().cpu().numpy()


def run_probes(
    runner: Runner, probes: Sequence[Probe], token_budget: int = 64, long_rope: bool = False
) -> list[Logits]:
    """Returns each probe's logits after its prompt and after each token of its reply.

    With `long_rope` they are computed as the beginnings of very long sequences would be.
    """
    long_rope_after = 1 if long_rope else runner.long_rope_after
    scheduler = Scheduler(
        SchedulerConfig(
            runner.cache_groups,
            runner.block_size,
            len(probes),
            token_budget,
            runner.shares_blocks,
            long_rope_after,
        )
    )
    return drive_probes(runner, scheduler, probes)


def drive_probes(
    runner: Runner,
    scheduler: Scheduler,
    probes: Sequence[Probe],
    on_plan: Callable[[StepPlan], None] | None = None,
) -> list[Logits]:
    """Steps a scheduler and a runner until every probe has ended, and returns each one's logits.

    `on_plan` sees each step's plan before it runs. A probe's index is its sequence id.
    """
    rows: list[list[Logits]] = [[] for _ in probes]
    last_arrival = max(probe.arrives for probe in probes)
    for step in count():
        for index, probe in enumerate(probes):
            if probe.arrives == step:
                scheduler.add(str(index), probe.prompt, probe.adapter)
        plan = scheduler.schedule()
        if not plan:
            if step >= last_arrival:
                break
            continue
        if on_plan:
            on_plan(plan)
        sampling = [int(chunk.sequence_id) for chunk in plan if chunk.samples]
        for index, row in zip(sampling, runner.run(plan), strict=True):
            rows[index].append(row)
            if len(rows[index]) == probes[index].num_rows:
                scheduler.remove(str(index))
            else:
                scheduler.append(str(index), probes[index].next_token(rows[index]))
    return [np.stack(found) for found in rows]
