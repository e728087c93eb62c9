"""Decides how long an idle engine waits for the rest of a burst of requests."""

import time

# As shares of a decode step's time, so that they suit any model and device.
_BETWEEN_ARRIVALS = 0.1
_IN_ALL = 0.5


class Burst:
    """Times an idle engine's wait for as many requests as its last step had sequences.

    Clients whose replies ended in one step often send their next within milliseconds. If the first
    began alone, it would soon be decoding, and the others' prompts would be cut into short steps
    that each read all the weights. The wait lasts only while requests keep coming.
    """

    def __init__(self) -> None:
        self._expected = 0
        self._gap = self._deadline = 0.0

    def begin(self, step_seconds: float) -> None:
        """Notes that a request has come to an idle engine."""
        self._gap = _BETWEEN_ARRIVALS * step_seconds
        self._deadline = time.monotonic() + _IN_ALL * step_seconds

    def end(self, num_sequences: int) -> None:
        """Ends any wait, as a step of this many sequences has been planned."""
        self._expected, self._deadline = num_sequences, 0.0

    def seconds_to_wait(self, num_arrived: int) -> float:
        """Returns how long to wait for one more request, or 0 to take a step now."""
        if num_arrived >= self._expected:
            return 0
        return max(0, min(self._gap, self._deadline - time.monotonic()))
