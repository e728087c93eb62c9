"""A sparse mixture of experts. Every rank has the router, and a share of each expert's units."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader, Synthetic
from rollserve.backends.native.layers.mlp import MlpSpec
from rollserve.backends.native.layers.weight_specs import LinearSpec, Part, TensorSpec, WeightSpec
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.kernels.base import Routing, Rows

_CHECKED_DISTINCT = 7  # experts, which then repeat. That divides no usual count or group


@dataclass(frozen=True)
class ExpertsSpec(LayerSpec):
    num_experts: int
    expert: MlpSpec  # in whose modules' names {} stands for the expert's number
    routing: Routing
    router: str
    router_bias: bool = False
    score_bias: TensorSpec | None = None  # which changes the choice, but not the weights
    expert_scales: TensorSpec | None = None  # of the weights
    shared: MlpSpec | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # a module with one output, whose sigmoid weighs that expert
    # If the routed experts work in a narrower space: the projections into it, and out of it.
    latent: tuple[LinearSpec, LinearSpec] | None = None

    def __post_init__(self) -> None:
        routing, (size, rest) = self.routing, divmod(self.num_experts, self.routing.num_groups)
        can_rank_groups = routing.top_groups == routing.num_groups or (
            routing.top_groups < routing.num_groups and size > 1
        )
        if rest or not can_rank_groups or not 0 < routing.top_k <= size * routing.top_groups:
            raise ValueError(f"{self.num_experts} experts cannot be chosen from by {routing}")

    @property
    def has_experts(self) -> bool:
        return True

    @property
    def lacks_on_gpu(self) -> str:
        return "experts"

    @property
    def router_linear(self) -> LinearSpec:
        parts = (Part.whole(self.router, self.num_experts),)
        hidden_size = self.latent[0].num_inputs if self.latent else self.expert.hidden_size
        return LinearSpec(parts, hidden_size, self.router_bias, role="router")

    @property
    def shared_gate_linear(self) -> LinearSpec | None:
        if not self.shared_gate:
            return None
        parts = (Part.whole(self.shared_gate, 1),)
        return replace(self.router_linear, parts=parts, bias=False, activation="sigmoid")

    def expert_linears(self, shard: Shard) -> Iterator[tuple[LinearSpec, LinearSpec]]:
        for number in range(self.num_experts):
            own = replace(
                self.expert,
                up=self.expert.up.format(number),
                down=self.expert.down.format(number),
                gate=self.expert.gate and self.expert.gate.format(number),
            )
            up, down = own.weights(shard)
            yield replace(up, role="expert"), replace(down, role="expert")

    def weights(self, shard: Shard) -> list[WeightSpec]:
        return [
            self.router_linear,
            *filter(None, [self.score_bias, self.expert_scales, self.shared_gate_linear]),
            *(self.latent or ()),
            *(self.shared.weights(shard) if self.shared else ()),
            *(linear for pair in self.expert_linears(shard) for linear in pair),
        ]

    def build(self, loader: Loader) -> "MixtureOfExperts":
        return MixtureOfExperts(self, loader)

    def can_split(self, tp_size: int) -> bool:
        return all(mlp.can_split(tp_size) for mlp in (self.expert, self.shared) if mlp)

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        return {"experts": partial(_run_kernel, self)}


class MixtureOfExperts:
    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._shard = loader.shard
        self.router = loader.linear_op(spec.router_linear)
        self.shared = spec.shared.build(loader) if spec.shared else None
        gate = spec.shared_gate_linear
        self.shared_gate = loader.linear_op(gate) if gate else None
        self.latent = list(map(loader.linear, spec.latent or ()))
        self.experts = loader.ops.experts(
            [
                (loader.linear_op(up), loader.linear_op(down))
                for up, down in spec.expert_linears(loader.shard)
            ],
            spec.routing,
            loader.tensor(spec.score_bias) if spec.score_bias else None,
            loader.tensor(spec.expert_scales) if spec.expert_scales else None,
        )

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        x, context = context.select(x), context.selected
        if self.shared and self.shared_gate:
            residual = context.ops.multiply(self.shared(x, context), self.shared_gate(x), residual)
        elif self.shared:
            residual = self.shared(x, context, residual)
        if not self.latent:
            return self.routed(x, self.router(x), context, residual)
        narrow, widen = self.latent
        return widen(self.routed(narrow(x, context), self.router(x), context), context, residual)

    def routed(
        self, x: Rows, logits: Rows, context: ForwardContext, residual: Rows | None = None
    ) -> Rows:
        partial_sum = self.experts(x, logits, residual if self._shard.is_first else None)
        return self._shard.sum_over_ranks(partial_sum, context.ops)


def _run_kernel(spec: ExpertsSpec, synthetic: Synthetic) -> list[Rows]:
    """Runs the model's routing over small experts. The linear op's check has their true sizes.

    The logits are given, so both op sets see the same, and rounding cannot change a choice.
    """
    small = replace(spec.expert, hidden_size=128, intermediate_size=48)
    up, down = small.weights(WHOLE)
    distinct = [(synthetic.linear(up), synthetic.linear(down)) for _ in range(_CHECKED_DISTINCT)]
    layers = [distinct[number % len(distinct)] for number in range(spec.num_experts)]
    bias = synthetic.tensor(spec.num_experts) / 10 if spec.score_bias else None
    scales = synthetic.tensor(spec.num_experts) if spec.expert_scales else None
    experts = synthetic.ops.experts(layers, spec.routing, bias, scales)
    widths = small.hidden_size, spec.num_experts  # of the inputs and the logits
    return [
        experts(*(synthetic.inputs(1, width) for width in widths)),
        experts(*(synthetic.inputs(70, width) for width in (*widths, small.hidden_size))),
    ]
