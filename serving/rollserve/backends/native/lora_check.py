"""Checks that an adapter fits a model, and says which of the model's modules it may change."""

from collections.abc import Iterator

from rollserve.backends.native.layers.weight_specs import LinearSpec, NormSpec
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.peft import AdapterWeights, require_shape, require_targets
from rollserve.errors import StartupError


def adaptable_linears(spec: ModelSpec, shard: Shard) -> Iterator[tuple[str, LinearSpec]]:
    """Yields the blocks' linear ops that take LoRA, each with its block's prefix."""
    for index, weight in spec.block_weights(shard):
        if isinstance(weight, LinearSpec) and weight.role == "dense":
            yield spec.block_name(index), weight


def replaceable_norms(spec: ModelSpec) -> dict[str, NormSpec]:
    """Returns, by name, the norms of the residual stream."""
    norms = {spec.head.norm.module: spec.head.norm} if spec.head.norm else {}
    for index, block in enumerate(spec.blocks):
        for before, _, after in block.branches:
            norms |= {spec.block_name(index) + n.module: n for n in (before, after) if n}
    return norms


def for_model(adapter: AdapterWeights, spec: ModelSpec) -> AdapterWeights:
    """Returns the adapter under the spec's names, without what it has for a vision tower.

    Raises StartupError if any other part of it does not fit a module that can be adapted.
    """
    updates = {
        spec.own_name(name): own for name, own in adapter.updates.items() if not spec.ignores(name)
    }
    saved = {
        spec.own_name(name): own for name, own in adapter.saved.items() if not spec.ignores(name)
    }
    vocabulary = spec.embedding.tokens, spec.head.linear
    matrices = {
        prefix + module: shape
        for prefix, linear in [*adaptable_linears(spec, WHOLE), *(("", op) for op in vocabulary)]
        for module, shape in linear.shapes.items()
    }
    require_targets(
        updates,
        list(matrices),
        "the token embedding, the head and the matrices inside the layers, but for routers, "
        "routed experts and kv_b_proj",
    )
    for module, update in updates.items():
        require_shape(module, (len(update.b), update.a.shape[1]), matrices[module])

    wholes = {op.parts[0].module: (matrices[op.parts[0].module], op.bias) for op in vocabulary}
    norms = {name: ((norm.width,), norm.bias) for name, norm in replaceable_norms(spec).items()}
    for module, (tensors, _) in saved.items():
        shape, has_bias = wholes.get(module) or norms.get(module) or ((), False)
        shapes = {"weight": shape, "bias": shape[:1]} if has_bias else {"weight": shape}
        if not shape or tensors.keys() != shapes.keys():
            raise StartupError(
                f"It has its own {module}.{min(tensors)}. Only the embedding, the head and the "
                "norms between layers can be replaced, each as a whole. Merge it into its base "
                "model, and serve that."
            )
        for key, tensor in tensors.items():
            require_shape(f"{module}.{key}", tuple(tensor.shape), shapes[key])
    return AdapterWeights(updates, saved)
