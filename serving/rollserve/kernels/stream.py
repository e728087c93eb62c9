"""All that crosses between the host and a device: copies, waiting, and CUDA graphs.

No other code pins memory, records events or captures. So the tests can put a stream here that
does its work as late as a GPU may, and see on a CPU what would go wrong on one.
"""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Replay = Callable[[], object]


class Stream:
    """A device's queue of work. This one is the CPU's, on which everything happens at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @staticmethod
    def of(device: torch.device) -> "Stream":
        return CudaStream(device) if device.type == "cuda" else Stream(device)

    def upload(self, values: Sequence[Any] | NDArray[Any] | Tensor, dtype: torch.dtype) -> Tensor:
        """Queues a copy to the device. `values` must not be changed afterwards."""
        return torch.as_tensor(values, dtype=dtype)

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Queues copies to the host, and returns a function that waits for them."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def capture(self, functions: Sequence[Callable[[], None]]) -> list[Replay]:
        """Records each function's kernels as a graph. Put the one that takes the most memory first.

        The graphs share their memory, so they must all be kept or all be dropped. They hold on to
        no tensor: whatever the functions read or write must be kept for as long.
        """
        return list(functions)


class CudaStream(Stream):
    def upload(self, values: Sequence[Any] | NDArray[Any] | Tensor, dtype: torch.dtype) -> Tensor:
        # From memory that is not pinned, a copy would first wait for all the queued work.
        pinned = torch.as_tensor(values, dtype=dtype).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[NDArray[Any]]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def capture(self, functions: Sequence[Callable[[], None]]) -> list[Replay]:
        # Destroying a graph spoils a capture that is under way, and from torch 2.13 it frees the
        # cuBLAS workspace of its stream. So old graphs go first, and these get their own stream.
        gc.collect()
        torch.cuda.synchronize(self.device)
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(stream):
                return [self._capture(function, pool) for function in functions]
        finally:
            if was_collecting:
                gc.enable()
            torch.cuda.synchronize(self.device)

    @staticmethod
    def _capture(function: Callable[[], None], pool: Any) -> Replay:
        function()  # which compiles its kernels, and sets cuBLAS up
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        return graph.replay
