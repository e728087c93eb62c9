"""The proof's kernels step: each op against its reference op in fp32, on this model's shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch

from rollserve.backends.native.layers.weight_specs import LinearSpec, NormSpec
from rollserve.backends.native.shard import WHOLE
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.weights import Weights
from rollserve.kernels.base import Affine, Linear, NormParams, Ops, QuantizedAffine, Rows
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.quantized_matrix import QuantizedMatrix
from rollserve.kernels.torch_ops import TorchOps
from rollserve.proof.error import relative_error

# Every output of a linear is computed alike, so checking a few hundred is enough.
_MAX_OUTPUTS = 500
_NUM_ROWS = (1, 19)  # decode and prefill take different tiles


class _Synthetic:
    """A source of random weights and inputs. Every instance draws the same, whatever its ops."""

    def __init__(self, ops: Ops, under_test: Ops, weights: Weights) -> None:
        self.ops = ops
        self.under_test = under_test
        self.weights = weights
        self._generator = torch.Generator().manual_seed(0)

    def affine(self, *shape: int) -> Affine:
        weight = torch.randn(shape, generator=self._generator) / shape[-1] ** 0.5
        bias = torch.randn(shape[0], generator=self._generator) / 10
        return Affine(weight.to(self.weights.dtype), bias.to(self.weights.dtype))

    def norm_params(self, spec: NormSpec) -> NormParams:
        return NormParams(self.affine(spec.width), spec.eps, spec.kind == "layer")

    def linear(self, spec: LinearSpec) -> Linear:
        shape = min(spec.num_outputs, _MAX_OUTPUTS), spec.num_inputs
        gate = self.affine(*shape) if spec.gate else None
        return self.ops.linear(self.affine(*shape), spec.activation, gate, self.weights.bits)

    def tensor(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.ops.device)

    def inputs(self, num_rows: int, width: int, mean: float = 0) -> Rows:
        values = torch.randn(num_rows, width, generator=self._generator) + mean
        return self.ops.rows(values.to(self.ops.device, self.ops.dtype))

    def indices(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)


_Check = Callable[[_Synthetic], list[Rows]]


def kernel_errors(spec: ModelSpec, ops: Ops, weights: Weights) -> Iterator[tuple[str, float]]:
    """Yields each op's name and error. A quantised linear's reference is dequantised."""
    reference = TorchOps(torch.device("cpu"), rotates=isinstance(ops, CpuOps))

    def outputs(check: _Check, of: Ops) -> list[torch.Tensor]:
        return [of.tensor(rows).float().cpu() for rows in check(_Synthetic(of, ops, weights))]

    all_checks = _checks(spec)
    for (kind, _), sample in weights.samples.items():
        all_checks[f"linear on {kind}"].append(partial(_run_stored, sample))
    for name, checks in all_checks.items():
        errors = [
            relative_error(ours.numpy(), expected.numpy())
            for check in checks
            for ours, expected in zip(outputs(check, ops), outputs(check, reference), strict=True)
        ]
        yield name, max(errors)


def _checks(spec: ModelSpec) -> defaultdict[str, list[_Check]]:
    """Returns, by op name, a check for each distinct way in which the model uses that op."""
    checks: defaultdict[str, list[_Check]] = defaultdict(list)
    checks["linear"].append(partial(_run_head, spec.head.linear))
    distinct: dict[object, tuple[str, _Check]] = {}
    for block in dict.fromkeys(spec.blocks):
        for weight in block.weights(WHOLE):
            if isinstance(weight, NormSpec):
                distinct[weight.named("")] = "norm", partial(_run_norm, weight)
            elif isinstance(weight, LinearSpec):
                key = weight.num_inputs, weight.activation, bool(weight.gate)
                distinct[key] = "linear", partial(_run_linear, weight)
    for name, check in distinct.values():
        checks[name].append(check)
    for layer in spec.layer_kinds:
        for name, check in layer.kernel_checks().items():
            checks[name].append(check)
    return checks


def _run_head(spec: LinearSpec, synthetic: _Synthetic) -> list[Rows]:
    ops, height, width = synthetic.ops, min(spec.num_outputs, _MAX_OUTPUTS), spec.num_inputs
    head = ops.linear(synthetic.affine(height, width), bits=synthetic.weights.head_bits)
    logits = [ops.logits(head, synthetic.inputs(count, width)) for count in _NUM_ROWS]
    return [head.embed(synthetic.indices(0, height - 1)), *map(ops.rows, logits)]


def _run_linear(spec: LinearSpec, synthetic: _Synthetic) -> list[Rows]:
    ops, height, width = synthetic.ops, min(spec.num_outputs, _MAX_OUTPUTS), spec.num_inputs
    op, outputs = synthetic.linear(spec), []
    for count in _NUM_ROWS:
        residual = None if spec.activation else synthetic.inputs(count, height)
        outputs.append(op(synthetic.inputs(count, width), residual))
    num_sums = 2 * height if spec.gate else height
    lora_delta = ops.zeros(3, num_sums)
    ops.scatter(synthetic.inputs(2, num_sums), synthetic.indices(2, 0), lora_delta)
    return [*outputs, op(synthetic.inputs(3, width), None, lora_delta)]


def _run_stored(sample: QuantizedMatrix, synthetic: _Synthetic) -> list[Rows]:
    op = synthetic.ops.linear(QuantizedAffine(sample))
    outputs = [op(synthetic.inputs(count, sample.num_inputs)) for count in _NUM_ROWS]
    return [*outputs, op.embed(synthetic.indices(0, len(sample) - 1))]


def _run_norm(spec: NormSpec, synthetic: _Synthetic) -> list[Rows]:
    norm = synthetic.ops.norm(synthetic.norm_params(spec))
    return [norm(synthetic.inputs(3, spec.width, mean=1), synthetic.inputs(3, spec.width))]
