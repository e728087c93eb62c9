"""The native runner for a GPU. It samples there, so a step can start before the last ends."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollserve.backends.native.runner import NativeRunner
from rollserve.engine.adjustment import LARGEST_SCORE, Adjustment, TokenValues
from rollserve.engine.runner import PENDING, Sampled, SampleExtras, SampleParams, StepPlan
from rollserve.kernels.stream import Stream

# The columns of the sampling kernel's parameters. SampleParams are those between the second and
# the last two.
_ROW, _ADJUSTED_ROW, _TYPICAL_P, _GIVEN_TOKEN, _NUM_COLUMNS = 0, 1, 8, 9, 10


class DeviceStep:
    """A step that the device may still be computing."""

    runs_on_host = False

    def __init__(self, logits: Tensor, ops: Any) -> None:
        self._logits, self._ops, self._stream = logits, ops, Stream.of(logits.device)
        # The rows that were sampled last, and their tokens.
        self.rows: Sequence[int] = ()
        self.tokens = logits[:0]

    def sample(
        self,
        rows: Sequence[int],
        params: Sequence[SampleParams],
        extras: Mapping[int, SampleExtras],
    ) -> Callable[[], Sequence[Sampled]]:
        columns = np.empty((len(rows), _NUM_COLUMNS))
        columns[:, _ROW] = rows
        columns[:, _ADJUSTED_ROW + 1 : _TYPICAL_P] = params or 0
        columns[:, [_ADJUSTED_ROW, _TYPICAL_P, _GIVEN_TOKEN]] = -1, 1, -1
        adjustments: dict[int, Adjustment] = {}  # by row
        for index, (adjustment, typical_p, _, token_id) in extras.items():
            columns[index, _TYPICAL_P:] = typical_p, -1 if token_id is None else token_id
            if adjustment:
                columns[index, _ADJUSTED_ROW] = len(adjustments)
                adjustments[rows[index]] = adjustment
        adjusted = self._adjusted(adjustments) if adjustments else self._logits
        on_device = self._stream.upload(columns, torch.float64)
        self.rows = rows
        self.tokens, logprobs = self._ops.sample(self._logits, adjusted, on_device)

        num_top = {index: own.num_top for index, own in extras.items() if own.num_top}
        likeliest = self._likeliest([rows[i] for i in num_top], max(num_top.values(), default=0))
        wait = self._stream.download(self.tokens, logprobs, *likeliest)

        def results() -> list[Sampled]:
            tokens, logprobs, *top = (values.tolist() for values in wait())
            sampled: list[Sampled] = list(zip(tokens, logprobs, strict=True))
            for (index, count), its_logprobs, its_ids in zip(num_top.items(), *top, strict=False):
                own = {tokens[index]: logprobs[index]}  # so that the token has one score, not two
                pairs = zip(its_ids[:count], its_logprobs, strict=False)
                sampled[index] = (
                    tokens[index],
                    logprobs[index],
                    [(i, own.get(i, p)) for i, p in pairs],
                )
            return sampled

        return results

    def _likeliest(self, rows: Sequence[int], count: int) -> Sequence[Tensor]:
        """Returns the highest log-probabilities in those rows, and their tokens."""
        if not rows:
            return ()
        logprobs = self._logits[self._stream.upload(rows, torch.long)].log_softmax(1)
        return logprobs.topk(min(count, logprobs.shape[1]))

    def _adjusted(self, by_row: Mapping[int, Adjustment]) -> Tensor:
        """Returns copies of those rows, each changed as `Adjustment.apply` would change it."""
        upload, adjustments = self._stream.upload, list(by_row.values())
        scores = self._logits[upload(list(by_row), torch.long)]
        flat, size = scores.view(-1), scores.shape[1]

        def entries(each: list[TokenValues | None]) -> tuple[Tensor, Tensor] | None:
            if not (given := [(row, own) for row, own in enumerate(each) if own]):
                return None
            places = np.concatenate([own.token_ids + np.int64(row * size) for row, own in given])
            values = np.concatenate([own.values for _, own in given])
            return upload(places, torch.long), upload(values, torch.float64)

        if forced := [row for row, each in enumerate(adjustments) if each.is_forced]:
            scores.index_fill_(0, upload(forced, torch.long), 0)
        if bias := entries([each.bias for each in adjustments]):
            flat.index_add_(0, bias[0], bias[1].float())
        if repetition := entries([each.repetition for each in adjustments]):
            places, penalty = repetition
            old = flat[places]
            new = torch.where(old < 0, old * penalty, old / penalty)
            flat[places] = new.clamp_(-LARGEST_SCORE, LARGEST_SCORE).float()
        if occurrence := entries([each.occurrence for each in adjustments]):
            flat.index_add_(0, occurrence[0], occurrence[1].float())
        if any(each.allowed is not None for each in adjustments):
            packed = np.full((len(adjustments), -(-size // 8)), 255, np.uint8)
            for row, each in enumerate(adjustments):
                if each.allowed is not None:
                    packed[row] = np.packbits(each.allowed, bitorder="little")
            bits = upload(packed, torch.uint8)[:, :, None] & upload(1 << np.arange(8), torch.uint8)
            scores.masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)
        return scores


class DeviceSamplingRunner(NativeRunner):
    _previous: tuple[StepPlan, DeviceStep]

    def submit(self, plan: StepPlan) -> DeviceStep:
        ends = accumulate(len(chunk.token_ids) for chunk in plan)
        pending = {
            chunk.sequence_id: end - 1
            for chunk, end in zip(plan, ends, strict=True)
            if chunk.token_ids[-1] == PENDING
        }

        def fill_pending(token_ids: Tensor) -> None:
            """Copies tokens straight from the previous step, which the host has yet to see."""
            its_plan, previous = self._previous
            index_of = {row: index for index, row in enumerate(previous.rows)}
            its_ends = accumulate(chunk.num_logits for chunk in its_plan)
            last_row = {c.sequence_id: end - 1 for c, end in zip(its_plan, its_ends, strict=True)}
            sources = [index_of[last_row[sequence_id]] for sequence_id in pending]
            to, source = self._stream.upload([list(pending.values()), sources], torch.long)
            token_ids[to] = previous.tokens[source]

        step = DeviceStep(self.launch(plan, fill_pending if pending else None), self.ops)
        self._previous = plan, step
        return step
