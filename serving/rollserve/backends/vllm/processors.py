"""Our logits processor, which runs in vLLM's workers for the sampling that they lack.

vLLM has two model runners, each with its own interface for one. GPUs use the second.
"""

from typing import Any

from torch import Tensor
from vllm.v1.sample import logits_processor as first_runner
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.gpu.sample import logits_processor as second_runner

from rollserve.backends.vllm.truncation import Truncation, keep_one, truncate
from rollserve.engine.sampling import uniform

# Keys of a request's `extra_args`: a Truncation; and a seed, with the position of its first token.
TRUNCATION, SEED = "rollserve_truncation", "rollserve_seed"


def for_config(config: Any) -> type | None:
    """Returns the processor for this config's runner. The first takes none with speculation."""
    if config.use_v2_model_runner:
        return SecondRunnerProcessor
    return None if config.speculative_config else FirstRunnerProcessor


def _truncation(params: Any, *_: object) -> Truncation | None:
    values = (params.extra_args or {}).get(TRUNCATION)
    return Truncation(*values) if values else None


def _seed(params: Any, prompt: object, output: list[int]) -> tuple[int, int, list[int]] | None:
    """Returns it with the reply's tokens, a list to which the runner goes on adding."""
    values = (params.extra_args or {}).get(SEED)
    return (values[0], values[1], output) if values else None


class FirstRunnerProcessor(first_runner.LogitsProcessor):  # type: ignore[misc]
    """It also draws seeded tokens, by their positions, as the second runner does by itself.

    This runner's own generators cannot resume a reply, and on a CPU a chunked prompt kills them.
    """

    def __init__(self, *_: object) -> None:
        self._by_row: dict[int, Truncation] = {}
        self._seeds: dict[int, tuple[int, int, list[int]]] = {}

    def is_argmax_invariant(self) -> bool:
        return True  # no greedy request has one. It then runs after the penalties, as it must

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._by_row, batch_update, _truncation)
        process_dict_updates(self._seeds, batch_update, _seed)

    def apply(self, logits: Tensor) -> Tensor:
        truncate(logits, list(self._by_row.items()))
        for row, (seed, first, output) in self._seeds.items():
            keep_one(logits[row], uniform(seed, first + len(output)))
        return logits


class SecondRunnerProcessor(second_runner.LogitsProcessor):  # type: ignore[misc]
    def __init__(self, *_: object) -> None:
        self._by_slot: dict[int, Truncation] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._by_slot.pop(req_idx, None)
        if truncation := _truncation(sampling_params):
            self._by_slot[req_idx] = truncation
        return truncation is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots, own = ctx.idx_mapping_np.tolist(), self._by_slot
        if own.keys().isdisjoint(slots):
            return logits
        if len(logits) != len(slots):  # drafts have rows too, and only the device knows whose
            slots = ctx.expanded_idx_mapping.tolist()
        return truncate(logits, [(row, own[slot]) for row, slot in enumerate(slots) if slot in own])
