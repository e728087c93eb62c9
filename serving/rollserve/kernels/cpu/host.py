"""Tunes what the kernels share with torch in one process: OpenMP's threads, and the heap."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_OMP_PAUSE_SOFT = 1


def openmp_entry() -> int:
    """The address of GOMP_parallel in whichever OpenMP runtime torch loaded, or 0."""
    function = _symbol("GOMP_parallel")
    if not function:
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def dismiss_openmp_threads() -> None:
    """Releases the OpenMP threads of a thread that has finished with torch, such as the loader.

    Each thread that calls torch gets a team. With more team members than cores, however idle,
    GNU OpenMP stops spinning between ops, and every op then begins by waking threads.
    """
    if pause := _symbol("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """Keeps the calling thread's torch ops off OpenMP's team. Other threads are not affected.

    After an op the team spins for milliseconds, on the cores that the kernels' threads need.
    """
    threads = torch.get_num_threads()  # a thread's first call also sets OpenMP's count
    set_threads = _symbol("omp_set_num_threads") or (lambda _: None)
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


def return_freed_memory() -> None:
    """Makes glibc return to the system the gaps in its heaps, which it would otherwise keep."""
    if malloc_trim := _symbol("malloc_trim"):
        malloc_trim(0)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, instead of returning it to the system.

    A step frees what the next one allocates, and returned pages would fault in again each time.
    """
    gc.collect()
    return_freed_memory()  # that of loading and the proof
    if mallopt := _symbol("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@cache
def _symbol(name: str) -> Any:
    """Looks up a C function in torch's library or any that it links to. None if absent."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
