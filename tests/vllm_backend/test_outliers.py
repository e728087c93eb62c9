"""The proof of an engine whose sound scores have outliers, as a quantised model's do."""

from contextlib import nullcontext
from itertools import count

import pytest
import torch

from rollserve.engine.types import Score, TokenEvent
from rollserve.proof.engine import prove_engine
from rollserve.proof.probes import make_probes
from rollserve.proof.record import Proof, ProofError
from rollserve.report import Attempt, Report


class Noisy:
    """Scores every prompt token -3, and every so often a generated one two nats less."""

    def __init__(self, period):
        self._events, self._errors = [], (2 * (n % period == 0) for n in count())

    def add(self, request):
        prompt = [Score(-3, [(0, -3)])] * (len(request.prompt) - 1)
        for left in reversed(range(request.max_new_tokens)):
            score = Score(-3 - next(self._errors))
            ending = None if left else "length"
            self._events.append(TokenEvent(request.id, 0, "", score, False, ending, prompt))

    def events(self):
        events, self._events = self._events, []
        return events


@pytest.mark.parametrize(
    ("period", "has_outliers", "passes"), [(4, True, True), (4, False, False), (1, True, False)]
)
def test_a_few_are_forgiven_and_a_fault_in_most_tokens_is_not(period, has_outliers, passes):
    proof = Proof(Attempt("vllm", "paged", "its own"), Report("model"))
    probes = make_probes(range(99), 99)
    with nullcontext() if passes else pytest.raises(ProofError, match="error is 2"):
        prove_engine(proof, Noisy(period), probes, torch.bfloat16, has_outliers=has_outliers)
