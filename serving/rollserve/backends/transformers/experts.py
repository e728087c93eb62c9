"""Runs a model's stacked experts on the packed kernel, through transformers' experts registry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollserve.backends.transformers.packing import packed_linear
from rollserve.kernels.base import Linear, Ops

_IMPLEMENTATION = "rollserve"


class PackedExperts:
    """One layer's experts. The model's own router chooses them, and its own code gates them."""

    def __init__(self, module: Any, ops: Ops) -> None:
        self._ops = ops
        self._layers: list[list[Linear]] = []  # the experts' first, and their second
        self._widths = []  # of their outputs
        for name in stack_names(module):
            stack = getattr(module, name)
            biases = getattr(module, f"{name}_bias").detach() if module.has_bias else None
            layer = []
            for expert in range(len(stack)):
                matrix = stack[expert].detach()
                matrix = matrix.t() if module.is_transposed else matrix
                layer.append(packed_linear(ops, matrix, None if biases is None else biases[expert]))
            self._layers.append(layer)
            self._widths.append(len(matrix))
            setattr(module, name, nn.Parameter(torch.empty(0)))  # some models read its dtype

    def __call__(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`x` is [tokens, width], and `chosen` and `weights` are [tokens, top_k]."""
        experts, top_k = chosen.flatten(), chosen.shape[1]
        counts = experts.bincount().tolist()
        choices = experts.argsort(stable=True).int().split(counts)  # for each expert
        hidden = self._run(0, x.repeat_interleave(top_k, 0), choices)
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        results = self._run(1, hidden, choices)
        if getattr(module, "has_post_expert_norm", False):
            results = module._apply_post_expert_norm(results, experts)
        return (results.view(len(x), top_k, -1) * weights[:, :, None]).sum(1)

    def _run(self, layer: int, x: Tensor, choices: Sequence[Tensor]) -> Tensor:
        """Puts each row through the expert that chose it, reading each expert once."""
        ops = self._ops
        inputs, outputs = ops.rows(x.contiguous()), ops.zeros(len(x), self._widths[layer])
        for linear, rows in zip(self._layers[layer], choices, strict=False):
            if len(rows):
                ops.scatter(linear(ops.select(inputs, rows)), rows, outputs)
        return ops.tensor(outputs)


def expert_modules(model: nn.Module) -> list[Any]:
    """Returns the modules that use the registry, which transformers 4 does not have."""
    return [m for m in model.modules() if hasattr(m, "has_gate") and hasattr(m, "is_transposed")]


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def pack_experts(model: Any, ops: Ops) -> int:
    """Moves every layer of experts to the packed kernel, and returns how many there are."""
    modules = expert_modules(model)
    for module in modules:
        module.packed_experts = PackedExperts(module, ops)
    if modules:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_IMPLEMENTATION, _forward)
        model.set_experts_implementation(_IMPLEMENTATION)
    return len(modules)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts: PackedExperts = module.packed_experts
    return experts(module, hidden_states, top_k_index, top_k_weights)
