"""Checks a whole engine, for the paths that probing a runner cannot reach, such as sampling."""

import math
from collections.abc import Sequence
from itertools import cycle
from statistics import median

import torch

from rollserve.engine.types import (
    Engine,
    ErrorEvent,
    Request,
    SamplingParams,
    TokenEvent,
    TokenRules,
)
from rollserve.proof.probes import Probe
from rollserve.proof.record import Proof, ProofError

SAMPLED = SamplingParams(0.7, top_k=3, top_p=0.9, min_p=0.01, seed=0, is_seed_known=True)

# In nats. A token at the wrong position, or from another's cache, is out by whole nats.
_LIMIT_IN_FP32, _LIMIT_IN_16_BITS = 0.01, 0.5


def prove_engine(
    proof: Proof,
    engine: Engine,
    probes: Sequence[Probe],
    dtype: torch.dtype,
    sampled: SamplingParams = SAMPLED,
    has_outliers: bool = False,
) -> None:
    """Generates replies in one batch, then scores each alone as a prompt, and compares the two.

    The error is the worst token's or, if a sound model `has_outliers`, the median.
    """
    requests = [
        Request(probe.prompt, max(1, len(probe.reply) - 1), sampling, logprobs=True)
        for probe, sampling in zip(probes, cycle((SamplingParams(), sampled)))
    ]
    errors = []
    for request, reply in zip(requests, _run(engine, requests), strict=True):
        tokens = [*request.prompt, *(event.token_id for event in reply)]
        top_k = request.sampling.top_k or 1
        rescoring = Request(tokens, 1, top_logprobs=top_k, prompt_logprobs=True)
        first_event = _run(engine, [rescoring])[0][0]
        for score, event in zip(first_event.prompt_scores[-len(reply) :], reply, strict=True):
            _, kth_logprob = score.top[-1]
            below_top_k = kth_logprob - score.logprob
            errors.append(max(abs(score.logprob - (event.logprob or 0)), below_top_k))
    error = median(errors) if has_outliers else max(errors)
    is_exact = dtype == torch.float32 and not has_outliers
    proof.require(
        math.inf if any(map(math.isnan, errors)) else error,
        _LIMIT_IN_FP32 if is_exact else _LIMIT_IN_16_BITS,
        f"{len(probes)} replies generated together against each read alone",
    )


def prove_token_rules(proof: Proof, engine: Engine, probe: Probe) -> None:
    """Forces a token and bans another, by the means that grammars and all such rules share."""
    ((likeliest,),) = _run(engine, [Request(probe.prompt, 1)])
    other = int(not likeliest.token_id)
    rules = TokenRules(forced_first=other), TokenRules(suppressed=[likeliest.token_id])
    (forced,), (banned,) = _run(engine, [Request(probe.prompt, 1, rules=own) for own in rules])
    num_broken = (forced.token_id != other) + (banned.token_id == likeliest.token_id)
    proof.require(num_broken, 0, "a forced token and a banned one")


def _run(engine: Engine, requests: Sequence[Request]) -> list[list[TokenEvent]]:
    """Runs requests to their ends, and returns each one's events."""
    replies: dict[str, list[TokenEvent]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while not all(reply and reply[-1].finish_reason for reply in replies.values()):
        for event in engine.events() or ():
            if isinstance(event, ErrorEvent):
                raise ProofError(event.message)
            replies[event.request_id].append(event)
    return list(replies.values())
