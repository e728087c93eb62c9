"""Has a model that was loaded in 16 bits compute in fp32, without room for its weights in fp32.

That gives the packed kernel its fp32 activations, and the proof a reference in plain torch.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rollserve.backends.transformers.experts import expert_modules, stack_names
from rollserve.backends.transformers.packing import Widened, plain_linears


@dataclass(frozen=True)
class _WidenedStack:
    """Stacked experts, which the model's own code takes one at a time."""

    stack: Tensor

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, expert: Any) -> Tensor:
        return self.stack[expert].float()


def widening_bytes(model: Any) -> int:
    """Returns how much more memory the model takes after `widen`, and after packing."""
    kept = [getattr(parent, name).weight for parent, name in plain_linears(model)]
    kept += [getattr(m, name) for m in expert_modules(model) for name in stack_names(m)]
    # A head that is tied to the embedding counts as both, since it stays and the other is widened.
    everywhere = sum(p.numel() for _, p in model.named_parameters(remove_duplicate=False))
    narrow = sum(tensor.numel() for tensor in kept)
    return int(2 * narrow + 4 * (everywhere - narrow) - sum(p.nbytes for p in model.parameters()))


def widen(model: Any) -> None:
    """Converts all to fp32 but the linear layers and the experts, which widen as they are used."""
    for parent, name in list(plain_linears(model)):
        setattr(parent, name, Widened(getattr(parent, name)))
    if modules := expert_modules(model):
        model.set_experts_implementation("eager")
    for module in modules:
        for name in stack_names(module):
            stack = getattr(module, name).detach()
            delattr(module, name)  # a parameter can be replaced only by another
            setattr(module, name, _WidenedStack(stack))
    model.float()
