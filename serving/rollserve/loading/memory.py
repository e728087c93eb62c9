"""Divides a device's memory between the weights and the KV cache."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from rollserve.config.settings import MAX_GPU_UTILIZATION, Settings
from rollserve.engine.runner import RECURRENT, CacheGroup, PagedCache
from rollserve.errors import NoMemoryError, StartupError
from rollserve.report import Memory, Report
from rollserve.resources import available_memory, format_bytes

logger = logging.getLogger(__name__)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return available_memory()
    torch.cuda.empty_cache()  # returns what loading and the proof have freed
    return torch.cuda.mem_get_info(device)[0]


def card_memory(device: torch.device) -> int:
    """Returns a GPU's whole memory, without the CUDA context that would take some from vLLM."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def gpu_budget(settings: Settings, device: torch.device) -> int:
    """Returns the bytes that the weights, the KV cache and a step may take on one GPU."""
    return int(min(settings.gpu_memory_utilization, MAX_GPU_UTILIZATION) * card_memory(device))


def peak_memory(function: Callable[[], object], device: torch.device) -> int:
    """Returns how much more of a GPU's memory is taken, at most, while a function runs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    function()
    return torch.cuda.max_memory_reserved(device) - before


def require_memory(weight_bytes: int, device: torch.device) -> None:
    """Raises NoMemoryError unless weights of this size fit on the device."""
    free = free_memory(device)
    if weight_bytes > free:
        raise NoMemoryError(
            f"The weights need {format_bytes(weight_bytes)} on {device}, and {format_bytes(free)} "
            "is free. Give the server more memory, or try option.quantize=int8."
        )


def reserve_weights(report: Report, weight_bytes: int, device: torch.device) -> None:
    """Records the weights' size in the report, and raises if they do not fit."""
    report.memory = Memory(free_memory(device), weight_bytes)
    require_memory(weight_bytes, device)


def size_batch(settings: Settings, bytes_per_sequence: int, device: torch.device) -> int:
    """Returns how many sequences may run at once, if each has a state of a fixed size.

    States get up to half of the cache's memory.
    """
    most = settings.max_rolling_batch_size
    if not bytes_per_sequence:
        return most
    count = min(most, max(1, _cache_memory(settings, device) // 2 // bytes_per_sequence))
    if count < most:
        logger.warning(
            "Each sequence has a state of %s, so max_rolling_batch_size is cut to %d from %d",
            format_bytes(bytes_per_sequence),
            count,
            most,
        )
    return count


def size_cache(
    settings: Settings,
    max_model_len: int,
    block_size: int,
    bytes_per_block: Mapping[PagedCache, int],
    device: torch.device,
    state_bytes: int = 0,
    step_bytes: int = 0,
    keeps_prefixes: bool = True,
) -> tuple[list[CacheGroup], int]:
    """Returns the cache groups that fit beside the states, and the longest sequence they hold.

    A sliding window's group first gets only what a full batch can hold at once, which leaves the
    memory to full attention. What that cannot use goes back to the windows, for prefix hits.
    """
    batch_size = settings.max_rolling_batch_size
    step_blocks = math.ceil(settings.max_rolling_batch_prefill_tokens / block_size)

    def groups_of(num_blocks: int, per_window: int = 0) -> list[CacheGroup]:
        groups = []
        for kind in bytes_per_block:
            most = num_blocks
            if kind.window:  # a window for each sequence, and two prompts' chunks
                most = batch_size * (math.ceil(kind.window / block_size) + 1) + 2 * step_blocks
            groups.append(CacheGroup(min(num_blocks, max(most, per_window)), kind))
        return groups

    def size_of(num_blocks: int, per_window: int = 0) -> int:
        return cache_bytes(groups_of(num_blocks, per_window), bytes_per_block)

    available = max(0, _cache_memory(settings, device, step_bytes) - state_bytes)
    # More than a full batch of full contexts could only ever hold old prefixes.
    limit = batch_size * math.ceil(max_model_len / block_size)
    if settings.kv_cache_memory_bytes and keeps_prefixes and not state_bytes:
        limit = max(limit, available // min(bytes_per_block.values()))
    num_blocks = bisect_right(range(limit + 1), available, key=size_of) - 1
    per_window = bisect_right(range(limit + 1), available, key=partial(size_of, num_blocks)) - 1

    capacity, size = num_blocks * block_size, format_bytes(size_of(num_blocks, per_window))
    summary = f"The KV cache holds {capacity} tokens in {size}"
    if capacity >= max_model_len:
        logger.info("%s", summary)
    elif settings.max_model_len or not capacity:
        raise StartupError(
            f"{summary}, less than one sequence of {max_model_len}. Lower option.max_model_len, "
            "raise option.kv_cache_memory_bytes, or give the server more memory."
        )
    else:
        logger.warning("%s, so max_model_len is cut to that from %d", summary, max_model_len)
    return groups_of(num_blocks, per_window), min(capacity, max_model_len)


def equal_groups(num_bytes: int, bytes_per_block: Mapping[PagedCache, int]) -> list[CacheGroup]:
    """Gives every group of attention as many blocks. Any recurrent states get half the bytes."""
    paged, states = dict(bytes_per_block), []
    if slot_bytes := paged.pop(RECURRENT, 0):
        num_bytes //= 2
        states.append(CacheGroup(num_bytes // slot_bytes, RECURRENT))
    return [CacheGroup(num_bytes // sum(paged.values()), kind) for kind in paged] + states


def cache_bytes(groups: Iterable[CacheGroup], bytes_per_block: Mapping[PagedCache, int]) -> int:
    return sum(num_blocks * bytes_per_block[kind] for num_blocks, kind in groups)


def _cache_memory(settings: Settings, device: torch.device, step_bytes: int = 0) -> int:
    """Returns the bytes for the KV cache and the states together, leaving `step_bytes` free."""
    wanted, free = settings.kv_cache_memory_bytes, free_memory(device)
    if wanted and wanted > free:
        raise NoMemoryError(
            f"option.kv_cache_memory_bytes is {format_bytes(wanted)}, and {format_bytes(free)} is "
            "free after the weights. Lower it, or leave it out."
        )
    if wanted:
        return wanted
    if device.type != "cuda":  # the other half is for the front and users' code
        return free // 2 // settings.cpu_replicas
    # Other processes' memory does not count against the budget, so two servers can share a card.
    unspent = gpu_budget(settings, device) - torch.cuda.memory_reserved(device)
    for_graphs_and_adapters = int((1 - MAX_GPU_UTILIZATION) * card_memory(device))
    return max(0, min(unspent, free - for_graphs_and_adapters) - step_bytes)
