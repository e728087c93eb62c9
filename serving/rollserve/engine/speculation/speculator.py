"""Chooses each step's draft tokens: those that are expected to save more time than they take."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rollserve.engine.sampling import sample_params
from rollserve.engine.sequence import SequenceState
from rollserve.engine.speculation.acceptance import Acceptance
from rollserve.engine.speculation.draft_model import DraftModel, Query
from rollserve.engine.speculation.lookup import PromptLookup
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request

logger = logging.getLogger(__name__)

_SURE_LOOKUP = 0.7  # a chance above which the draft model is not asked
_SHORT_REPLY = 32  # tokens. A reply is expected to go on for this long, or as long as it has


class _Guess(NamedTuple):
    token_id: int
    confidence: float
    source: Acceptance


class _Drafter:
    """One sequence's draft for the next step, and how its earlier guesses have fared."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.by_lookup = Acceptance((3, 4, 8), (0.25, 0.35, 0.5, 0.8))  # by the match's length
        self.by_model = Acceptance((0.25, 0.5, 0.75, 0.9), (0.3, 0.5, 0.65, 0.8, 0.95))
        self._lookup = PromptLookup()
        self.begin_draft(0, 0)

    def begin_draft(self, num_generated: int, limit: int) -> None:
        self.num_generated = num_generated
        self.limit = min(limit, self.request.max_new_tokens - num_generated - 1)
        self.draft: list[int] = []
        self.chance = 1.0  # that all of the draft is right
        self.guesses: list[_Guess] = []  # the draft's tokens, and one that was left out
        self._looked_up: Iterator[tuple[int, int]] = iter(())
        self.next_guess: _Guess | None = None

    def update(self, sequence: SequenceState, limit: int) -> None:
        """Scores the last guesses, whether or not they were drafted, and begins the next draft."""
        token_ids = sequence.token_ids(len(self._lookup), sequence.num_tokens)
        self.by_lookup.fade()
        self.by_model.fade()
        for guess, token_id in zip(self.guesses, token_ids, strict=False):
            guess.source.record(guess.confidence, guess.token_id == token_id)
            if guess.token_id != token_id:
                break
        self._lookup.extend(token_ids)
        self.begin_draft(len(sequence.generated), limit)
        self._looked_up = self._lookup.continuation()
        self.look_up()

    def look_up(self) -> None:
        found = next(self._looked_up, None)
        self.next_guess = _Guess(*found, self.by_lookup) if found else None

    @property
    def num_expected_tokens(self) -> int:
        """How many more tokens the reply is likely to have."""
        most = self.request.max_new_tokens - self.num_generated
        return min(most, max(self.num_generated, _SHORT_REPLY))

    @property
    def next_chance(self) -> float:
        """The chance that the next guess is right, and all before it."""
        guess = self.next_guess
        return self.chance * guess.source.chance(guess.confidence) if guess else 0


class _Payoff:
    """The tokens that a step is expected to give and its time, as draft tokens are added to it."""

    def __init__(self, num_sequences: int, seconds: Callable[[int], float]) -> None:
        self.num_rows = num_sequences
        self.drafting_seconds = 0.0
        self._num_expected = float(num_sequences)
        self._seconds = seconds

    def improves(self, chances: Sequence[float], drafting_seconds: float = 0) -> bool:
        """Whether draft tokens with these chances would raise its tokens a second."""
        before = self._seconds(self.num_rows) + self.drafting_seconds
        after = self._seconds(self.num_rows + len(chances)) + self.drafting_seconds
        return (self._num_expected + sum(chances)) * before > self._num_expected * (
            after + drafting_seconds
        )

    def saving(self, chance: float, drafting_seconds: float) -> float:
        """Returns the seconds that one of its tokens takes less, if each step has such a draft."""
        plain = self._seconds(self.num_rows) / self.num_rows
        return plain - (plain + drafting_seconds) / (1 + chance)

    def add(self, chance: float) -> None:
        self.num_rows += 1
        self._num_expected += chance


class Speculator:
    """Drafts by prompt lookup and, where that is unsure, with a draft model if there is one."""

    def __init__(self, max_length: int, draft_model: DraftModel | None = None) -> None:
        self._max_length = max_length
        self._model = draft_model
        self._model_seconds = 0.0  # for one of its steps. It rises slowly, as a step may be held up
        self._drafters: dict[str, _Drafter] = {}

    def propose(
        self,
        decoding: Sequence[tuple[SequenceState, Request]],
        max_rows: int,
        step_time: StepTime,
    ) -> dict[str, list[int]]:
        """Returns drafts for a step in which these sequences decode, by their ids."""
        payoff, growing = _Payoff(len(decoding), step_time.seconds), []
        for sequence, request in decoding:
            if sequence.id not in self._drafters:
                self._drafters[sequence.id] = _Drafter(request)
            growing.append(drafter := self._drafters[sequence.id])
            drafter.update(sequence, self._max_length)
        drafters, with_model = growing, self._prepare_model(decoding, payoff)

        # A token for each in turn, since a draft's later tokens are ever less likely to count.
        while growing := [
            d for d in growing if len(d.draft) < d.limit and payoff.num_rows < max_rows
        ]:
            self._ask_model([d for d in growing if d.request.id in with_model], payoff)
            growing.sort(key=lambda drafter: -drafter.next_chance)
            growing = [drafter for drafter in growing if _extend(drafter, payoff, max_rows)]
        return {drafter.request.id: drafter.draft for drafter in drafters}

    def forget(self, sequence_id: str) -> None:
        self._drafters.pop(sequence_id, None)
        if self._model:
            self._model.forget(sequence_id)

    def _prepare_model(
        self, decoding: Sequence[tuple[SequenceState, Request]], payoff: _Payoff
    ) -> set[str]:
        """Returns the ids of the sequences for which the draft model is to draft in this step."""
        unsure = [
            (sequence, drafter)
            for sequence, _ in decoding
            if (drafter := self._drafters[sequence.id]).next_chance < _SURE_LOOKUP
        ]
        if not (self._model and self._is_worth_a_step([d for _, d in unsure], payoff)):
            self._model_seconds *= 0.99  # or one slow step could keep it from ever running again
            return set()

        def saving(sequence_id: str) -> float:
            drafter = self._drafters[sequence_id]
            each = payoff.saving(drafter.by_model.mean, self._model_seconds / len(unsure))
            return drafter.num_expected_tokens * each

        try:
            return self._model.prepare([sequence for sequence, _ in unsure], saving)
        except Exception:
            self._give_up_model()
            return set()

    def _ask_model(self, drafters: Sequence[_Drafter], payoff: _Payoff) -> None:
        """Replaces their next guesses with the draft model's, or with none if that does not pay."""
        for drafter in drafters:
            drafter.next_guess = None
        if not (self._model and self._is_worth_a_step(drafters, payoff)):
            return
        queries = [
            Query(d.request.id, d.draft, sample_params(d.request, d.num_generated + len(d.draft)))
            for d in drafters
        ]
        began = time.monotonic()
        try:
            answers = self._model.next_tokens(queries)
        except Exception:
            self._give_up_model()
            return
        payoff.drafting_seconds += (seconds := time.monotonic() - began)
        self._model_seconds = min(seconds, 1.2 * self._model_seconds or seconds)
        for drafter, answer in zip(drafters, answers, strict=True):
            drafter.next_guess = _Guess(*answer, drafter.by_model) if answer else None

    def _is_worth_a_step(self, drafters: Sequence[_Drafter], payoff: _Payoff) -> bool:
        chances = [drafter.chance * drafter.by_model.mean for drafter in drafters]
        return bool(chances) and payoff.improves(chances, self._model_seconds)

    def _give_up_model(self) -> None:
        logger.exception("The draft model failed, so drafts now come from the prompt alone")
        self._model = None


def _extend(drafter: _Drafter, payoff: _Payoff, max_rows: int) -> bool:
    """Adds a drafter's next guess to its draft if that pays, and returns whether it did."""
    guess, chance = drafter.next_guess, drafter.next_chance
    if guess is None:
        return False
    drafter.guesses.append(guess)
    if payoff.num_rows >= max_rows or not payoff.improves([chance]):
        return False
    payoff.add(chance)
    drafter.draft.append(guess.token_id)
    drafter.chance = chance
    drafter.look_up()
    return True
