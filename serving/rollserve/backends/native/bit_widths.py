"""Decides to how many bits `option.quantize` rounds each matrix.

With int4, the matrices whose errors move the logits most get more, so that the whole takes no more
than llama.cpp's Q4_K_M. docs/performance.md has the sizes and the loss.
"""

from rollserve.backends.native.layers.weight_specs import LinearSpec, Part
from rollserve.backends.native.spec import ModelSpec
from rollserve.kernels.quantize import Bits

_NARROW = 1024  # Models of a smaller hidden size lose the most, and have the least memory to save.


def head_bits(setting: Bits) -> int:
    return max(setting, 6)


def bits_of(
    setting: Bits, model: ModelSpec, block: int | None, linear: LinearSpec, part: Part
) -> int | None:
    """Returns the width of a linear op's part, or None if it stays as it is."""
    usual = 5 if setting == 4 and model.hidden_size < _NARROW else setting
    if block is None:
        embedding, per_layer = model.embedding.tokens, model.embedding.per_layer
        if linear == model.head.linear or (linear == embedding and model.head.tied):
            return head_bits(setting)
        return usual if linear in (embedding, per_layer and per_layer.tokens) else None
    if linear.role not in ("dense", "expert"):
        return None
    if linear.ends_with == "values" and part is linear.parts[-1]:
        return max(usual, 6)
    eighth = len(model.blocks) // 8
    is_at_an_end = not eighth <= block < len(model.blocks) - eighth
    return max(usual, 5) if linear.ends_with == "mlp output" and is_at_an_end else usual
