"""A stand-in for a GPU, on which the real `CudaStream` and Triton's interpreter run.

Like a GPU it only queues work, and it does that work as late as one may: when the host waits. Until
then every result is poison. Its graphs replay the recorded work on the same memory, and fail on
whatever would break a real capture or a real replay.
"""

import contextlib
import weakref
from collections import deque
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from rollserve.kernels.stream import CudaStream, Stream

_HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class DeviceFault(BaseException):
    """Not an Exception, so that no recovery hides it."""


class Address:
    """Where a tensor's values are. As in a graph, it does not keep them there."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype, self._layout = (
            tensor.dtype,
            (tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

    def tensor(self):
        if (storage := self._storage()) is None:
            raise DeviceFault("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    def __init__(self, device):
        self._device, self.work, self.own_memory = device, [], []

    def capture_begin(self, pool, capture_error_mode):
        self._stream, self._device.capturing = self._device.stream, self

    def capture_end(self):
        self._device.capturing = None

    def replay(self):
        if self._stream.has_lost_a_graph:
            raise DeviceFault(
                "a graph was destroyed, and with it the workspace of this one's stream"
            )
        self._device.num_replays += 1
        for function, arguments in self.work:
            with _disable_current_modes():
                self._device.submit(function, *tree_map_only(Address, Address.tensor, arguments))

    def __del__(self):
        self._stream.has_lost_a_graph = True
        self._device.was_capture_spoiled |= self._device.capturing is not None


class LateDevice(TorchDispatchMode):
    """Use it as a context, on each thread that launches work. The others are the host."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.queue, self.capturing, self.stream = deque(), None, self._new_stream()
        self.num_done = self.num_replays = 0
        self.was_capture_spoiled = False
        self.backlogs = []  # how much work was still queued after each wait
        fakes = {
            "CUDAGraph": partial(Graph, self),
            "Stream": self._new_stream,
            "stream": self._on_stream,
            "current_stream": lambda device: SimpleNamespace(record_event=self._record_event),
            "synchronize": lambda device=None: self._record_event().synchronize(),
            "graph_pool_handle": object,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        to, launch = Tensor.to, InterpretedFunction.run

        def copy_to(tensor, *arguments, non_blocking=False, **named):
            return tensor.clone() if non_blocking else to(tensor, *arguments, **named)

        monkeypatch.setattr(Stream, "of", CudaStream)
        monkeypatch.setattr(Tensor, "to", copy_to)
        monkeypatch.setattr(Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        monkeypatch.setattr(
            InterpretedFunction,
            "run",
            lambda kernel, *arguments, **named: self.submit(
                partial(launch, kernel), arguments, named
            ),
        )

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        named = named or {}
        if op in _HOST_READS:
            raise DeviceFault(f"{op} makes the host wait for all the queued work")
        if op.is_view or "empty" in op.__name__:
            return self._allocated(op(*arguments, **named), is_new=not op.is_view)
        if op._schema.is_mutable:
            self.submit(op, arguments, named)
            return arguments[0]
        results = self._allocated(op(*arguments, **named), is_new=True)  # only for their shapes

        def compute(outputs, *arguments, **named):
            for output, value in zip(outputs, tree_leaves(op(*arguments, **named)), strict=True):
                output.copy_(value)

        self.submit(compute, (tree_leaves(results), *arguments), named)
        return results

    def submit(self, function, arguments, named):
        if self.capturing:
            self.capturing.work.append(
                (function, tree_map_only(Tensor, Address, (arguments, named)))
            )
        else:
            self.queue.append(partial(function, *arguments, **named))

    def _allocated(self, results, is_new):
        for tensor in tree_leaves(results) if is_new else ():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)  # 0 is a valid index
            if self.capturing:
                self.capturing.own_memory.append(tensor)
        return results

    def _pin(self, tensor):
        if self.capturing:
            raise DeviceFault("a graph would upload the same values at every replay")
        with _disable_current_modes():
            return tensor.clone()

    def _record_event(self):
        if self.capturing:
            raise DeviceFault("the host cannot wait during a capture")
        return SimpleNamespace(
            synchronize=partial(self._work_until, self.num_done + len(self.queue))
        )

    def _work_until(self, count):
        with _disable_current_modes(), torch.no_grad():
            while self.num_done < count:
                self.num_done += 1
                self.queue.popleft()()
        self.backlogs.append(len(self.queue))

    @staticmethod
    def _new_stream(device=None):
        return SimpleNamespace(has_lost_a_graph=False)

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before
