"""The recurrent op in plain torch, which is the C++ kernel's reference."""

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.kernels.base import MAX_UNCOMMITTED, RecurrentParams


class TorchRecurrent:
    def __init__(self, spec: RecurrentParams) -> None:
        self._spec = spec
        keys, values = spec.num_key_heads * spec.key_dim, spec.num_heads * spec.head_dim
        self._conv_widths = [keys, keys, values]
        self._num_earlier = spec.conv.weight.shape[1] - 1  # tokens that the convolution reads
        # A history has the inputs, but for z, of those tokens and then of any draft's.
        width = sum(self._conv_widths) + (2 if spec.is_delta else 1) * spec.num_heads
        self._histories = torch.empty(0, self._num_earlier + MAX_UNCOMMITTED, width)
        self._states = torch.empty(0, spec.num_heads, spec.key_dim, spec.head_dim)
        self.bytes_per_block = 4 * sum(t.shape[1:].numel() for t in (self._histories, self._states))

    def allocate(self, num_blocks: int) -> None:
        self._histories = torch.empty(num_blocks, *self._histories.shape[1:])
        self._states = torch.empty(num_blocks, *self._states.shape[1:])

    def __call__(self, x: Tensor, spans: Tensor) -> Tensor:
        spec, earlier, width = self._spec, self._num_earlier, self._histories.shape[2]
        inputs, gates = x[:, :width].float(), functional.silu(x[:, width:].float())
        y = torch.empty_like(gates)
        for row, length, slot, source, num_replayed, num_committed, *snapshots in spans.tolist():
            history, state = torch.zeros(earlier, width), torch.zeros(self._states.shape[1:])
            if source >= 0:
                history = self._histories[source, : earlier + num_replayed]
                state = self._states[source]
            history = torch.cat([history, inputs[row : row + length]])
            pairs = zip(snapshots[::2], snapshots[1::2], strict=True)
            saves = [(num_replayed + n, to) for n, to in [*pairs, (num_committed, slot)] if n]
            for token, scanned in enumerate(zip(*self._convolved(history), strict=True)):
                state, output = self._advance(state, *scanned)
                if token >= num_replayed:
                    y[row + token - num_replayed] = output
                for count, to in saves:
                    if count == token + 1:
                        self._states[to] = state
                        self._histories[to, :earlier] = history[count : count + earlier]
            kept = history[num_committed and num_replayed + num_committed :]
            self._histories[slot, : len(kept)] = kept
        if spec.is_delta:
            return (self._normalised(y, spec.num_heads) * gates).to(x.dtype)
        return self._normalised(y * gates, spec.num_key_heads).to(x.dtype)

    def _convolved(self, history: Tensor) -> tuple[Tensor, ...]:
        """Returns, by token and by head, the queries, keys, values, decays and steps."""
        spec, (weight, bias) = self._spec, self._spec.conv
        mixed = functional.conv1d(
            history[:, : len(weight)].t(), weight[:, None], bias, groups=len(weight)
        )
        q, k, v = functional.silu(mixed.t()).split(self._conv_widths, 1)
        group = spec.num_heads // spec.num_key_heads
        q, k = (t.unflatten(1, (-1, spec.key_dim)).repeat_interleave(group, 1) for t in (q, k))
        a, *b = history[self._num_earlier :, len(weight) :].split(spec.num_heads, 1)
        steps = functional.softplus(a + spec.step_bias)
        decays = torch.exp(-spec.decay_rates * steps)
        if spec.is_delta:
            q, k = (t * torch.rsqrt(t.square().sum(2, keepdim=True) + 1e-6) for t in (q, k))
            q, steps = q / spec.key_dim**0.5, b[0].sigmoid()
        return q, k, v.unflatten(1, (-1, spec.head_dim)), decays, steps

    def _advance(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = state * decay[:, None, None]
        update = v - (k[:, None] @ state)[:, 0] if self._spec.is_delta else v
        state = state + k[:, :, None] * (step[:, None] * update)[:, None]
        return state, ((q[:, None] @ state)[:, 0] + self._spec.skip[:, None] * v).flatten()

    def _normalised(self, y: Tensor, num_groups: int) -> Tensor:
        groups = y.unflatten(1, (num_groups, -1))
        groups = groups * torch.rsqrt(groups.square().mean(2, keepdim=True) + self._spec.eps)
        return torch.mul(groups.flatten(1), self._spec.norm_weight)
