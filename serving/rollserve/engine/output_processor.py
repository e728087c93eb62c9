"""Turns a request's tokens into events, and decides where its reply ends."""

from bisect import bisect_right
from collections import deque

from msgspec.structs import replace

from rollserve.engine.detokenizer import MAX_UNFINISHED_BYTES, Detokenizer
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import FinishReason, Request, Score, Thought, TokenEvent


class _Answer:
    """Tells the tokens of a reply's answer from its thought, and the whitespace around that."""

    def __init__(self, thought: Thought) -> None:
        self._thought = thought
        self._recent: deque[int] = deque(maxlen=max(len(thought.opener), len(thought.closer)))
        self._is_thinking = not thought.opener
        self._has_thought = self._has_begun = False

    def includes(self, token_id: int, text: str) -> bool:
        """Takes the next token."""
        self._recent.append(token_id)
        marker = self._thought.closer if self._is_thinking else self._thought.opener
        if not self._has_thought and tuple(self._recent)[-len(marker) :] == marker:
            self._has_thought, self._is_thinking = self._is_thinking, not self._is_thinking
            self._has_begun = False
        elif not self._is_thinking and text.strip():
            self._has_begun = True
        return self._has_begun


class OutputProcessor:
    """Detokenizes one sequence, and holds an event back while it may be part of a stop string.

    Holding whole events, rather than moving text to later ones, leaves each token its own text.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer, num_cached: int = 0) -> None:
        self.num_cached = num_cached
        self._request = request
        self._special_ids = tokenizer.special_ids
        self._detokenizer = Detokenizer(
            tokenizer, () if request.is_message else request.context, request.skip_special_tokens
        )
        self._stops = self._all_stops = tuple(sorted(request.stop_strings))  # those that count now
        self._answer = _Answer(request.thought) if request.thought and self._stops else None
        self._stop_string = ""  # that has ended the reply
        self._held: list[TokenEvent] = []
        self._held_text = ""
        self._num_clear = 0  # its leading characters, at which no stop string can begin
        self._num_tokens = 0
        self.prompt_scores: list[Score] = []
        # Events for the tokens of an earlier engine have gone out, but for any that it held back.
        self._num_repeated = len(request.generated)
        for token_id in request.generated:
            self.push(token_id)

    def push(self, token_id: int, score: Score | None = None) -> list[TokenEvent]:
        """Takes a token, and returns the events that can go out now.

        The reply is over if the last has a finish reason.
        """
        request = self._request
        self._num_tokens += 1
        reason: FinishReason | None = None
        silent = False
        if token_id in request.eos_token_ids:
            is_forced = request.rules.forced_last and self._num_tokens >= request.max_new_tokens
            reason, silent = "length" if is_forced else "eos_token", not request.include_eos
        elif token_id in request.stop_token_ids:
            reason, silent = "stop_sequence", not request.include_stop
        text = "" if silent else self._detokenizer.push(token_id)
        special = token_id in self._special_ids
        event = TokenEvent(request.id, token_id, text, score, special)
        if self._num_tokens == 1:
            event = replace(event, prompt_scores=self.prompt_scores, num_cached=self.num_cached)
        if self._answer:
            self._stops = self._all_stops if self._answer.includes(token_id, text) else ()
        is_last = reason is not None or self._num_tokens >= request.max_new_tokens
        may_hold = self._stops or self._held or self._detokenizer.unfinished
        events = self._hold(event, reason, is_last) if is_last or may_hold else [event]
        if not self._num_repeated:
            return events
        new = events[self._num_repeated :]
        self._num_repeated -= len(events) - len(new)
        return new

    def _hold(
        self, event: TokenEvent, reason: FinishReason | None, is_last: bool
    ) -> list[TokenEvent]:
        """Adds an event to those that are held back, and returns those that can go out."""
        self._held.append(event)
        self._held_text += event.text
        if (cut := self._find_stop(len(event.text))) is not None:
            return self._finish("stop_sequence", cut)
        if is_last:
            self._flush_unfinished()
            return self._finish(reason or "length", None)
        return self._release()

    def _find_stop(self, num_new: int) -> int | None:
        """Returns where to cut the held text, if its new characters complete a stop string."""
        request, text = self._request, self._held_text
        if not self._stops or self._num_tokens < request.min_new_tokens:
            return None
        # The first to be complete, however the text was tokenized.
        for end in range(len(text) - num_new + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._stop_string = stop
                is_kept = request.include_stop or stop in request.kept_stop_strings
                return end if is_kept else end - len(stop)
        return None

    def _begins_a_stop(self, text: str) -> bool:
        """Whether a longer stop string begins so. If any does, the next in sorted order does."""
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

    def _release(self) -> list[TokenEvent]:
        """Returns the events whose text can no longer be part of a stop string or a character."""
        text = self._held_text
        while self._num_clear < len(text) and not self._begins_a_stop(text[self._num_clear :]):
            self._num_clear += 1
        most = len(self._held) - (MAX_UNFINISHED_BYTES if self._detokenizer.unfinished else 0)
        count = num_chars = 0
        while count < most and num_chars + len(self._held[count].text) <= self._num_clear:
            num_chars += len(self._held[count].text)
            count += 1
        released = self._held[:count]
        del self._held[:count]
        self._held_text, self._num_clear = text[num_chars:], self._num_clear - num_chars
        return released

    def _flush_unfinished(self) -> None:
        """Shows a character that the reply ends inside as the tokenizer would: as U+FFFD."""
        if unfinished := self._detokenizer.unfinished:
            last = max((i for i, event in enumerate(self._held) if not event.special), default=-1)
            self._held[last] = replace(self._held[last], text=self._held[last].text + unfinished)

    def _finish(self, reason: FinishReason, num_chars: int | None) -> list[TokenEvent]:
        events = []
        for event in self._held:
            events.append(replace(event, text=event.text[:num_chars]))
            if num_chars is not None:
                num_chars -= len(events[-1].text)
        events[-1] = replace(events[-1], finish_reason=reason, stop_string=self._stop_string)
        return events
