"""Gemma 4's feed-forward layer: a dense MLP and experts side by side, each with its own norms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader, Synthetic
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.mlp import MlpSpec
from rollserve.backends.native.layers.weight_specs import NormSpec, TensorSpec, WeightSpec
from rollserve.backends.native.shard import Shard
from rollserve.kernels.base import Affine, NormParams, Rows


@dataclass(frozen=True)
class MlpAndExpertsSpec(LayerSpec):
    mlp: MlpSpec
    mlp_norms: tuple[NormSpec, NormSpec]  # before it and after it
    experts: ExpertsSpec
    expert_norms: tuple[NormSpec, NormSpec]
    router_scale: TensorSpec  # the weights of the router's own norm, times the root of its width

    @property
    def has_experts(self) -> bool:
        return True

    @property
    def lacks_on_gpu(self) -> str:
        return self.experts.lacks_on_gpu

    def weights(self, shard: Shard) -> list[WeightSpec]:
        others = *self.mlp_norms, *self.expert_norms, self.router_scale
        return [*self.mlp.weights(shard), *self.experts.weights(shard), *others]

    def build(self, loader: Loader) -> "MlpAndExperts":
        return MlpAndExperts(self, loader)

    def can_split(self, tp_size: int) -> bool:
        return self.mlp.can_split(tp_size) and self.experts.can_split(tp_size)

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        return self.experts.kernel_checks()


class MlpAndExperts:
    def __init__(self, spec: MlpAndExpertsSpec, loader: Loader) -> None:
        self.mlp, self.experts = spec.mlp.build(loader), spec.experts.build(loader)
        self.before_mlp, self.after_mlp = map(loader.norm, spec.mlp_norms)
        self.before_experts, self.after_experts = map(loader.norm, spec.expert_norms)
        scale = loader.tensor(spec.router_scale) / spec.mlp.hidden_size**0.5
        self.before_router = loader.ops.norm(
            NormParams(Affine(scale), spec.mlp_norms[0].eps, False)
        )

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        x, context = context.select(x), context.selected
        dense = self.after_mlp(self.mlp(self.before_mlp(x), context), residual)
        logits = self.experts.router(self.before_router(x))
        return self.after_experts(
            self.experts.routed(self.before_experts(x), logits, context), dense
        )
