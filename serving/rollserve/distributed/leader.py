"""Rank 0's side of tensor parallelism: it gathers the other ranks, and sends them each step."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from rollserve.backends.native.lora import Lora
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.shard import Shard
from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.distributed import messages
from rollserve.distributed.launcher import RankError, RankLauncher, abort_group, follower_command
from rollserve.distributed.messages import RankChannel
from rollserve.distributed.runner_config import RunnerConfig
from rollserve.engine.runner import AsyncRunner, CacheGroup, Logits, PagedCache, Step, StepPlan
from rollserve.errors import StartupError, describe
from rollserve.loading.context import SizedRunner
from rollserve.loading.hardware import Hardware
from rollserve.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
T = TypeVar("T")

# The settings that followers get from rank 0: those that say which model to build, and how.
_SHARED_SETTINGS = {
    "dtype",
    "disable_custom_kernels",
    "revision",
    "trust_remote_code",
    "hf_overrides",
    "rope_scaling",
    "rope_factor",
    "rope_theta",
}


class TpGroup:
    """Rank 0's handle on a tensor-parallel group.

    Under torchrun the other ranks are running already. Otherwise it spawns them.
    """

    def __init__(self, tp_size: int, settings: Settings, hardware: Hardware) -> None:
        launched = Placement.from_launcher(os.environ)
        self.shard = Shard(0, tp_size, distributed.all_reduce)
        self.num_local = launched.num_local if launched else tp_size  # ranks on this host
        self._command_lock = threading.Lock()  # held from a command until all have answered it
        self._broadcast_lock = threading.Lock()  # so that all ranks get messages in one order
        self._answers: SimpleQueue[tuple[int, messages.Done]] = SimpleQueue()
        self._num_threads = hardware.num_threads
        self._launcher = RankLauncher()

        host = "127.0.0.1" if self.num_local == tp_size else "0.0.0.0"
        with _listen(host, launched.port if launched else 0) as listener:
            if not launched:
                self._spawn_followers(listener.getsockname()[1])
            self._channels = self._accept_followers(listener, settings.model_loading_timeout)
        store = _create_store(host, tp_size)
        for rank, channel in self._channels.items():
            self._launcher.watch(rank, channel, self._on_message)
        shared = settings.model_dump(include=_SHARED_SETTINGS)
        self.broadcast(messages.InitGroup(store.port, shared))
        last = self._channels[tp_size - 1]
        messages.init_process_group(store, 0, tp_size, last, hardware.device)

    def broadcast(self, message: messages.Message) -> None:
        """Sends a message to every other rank. A broken channel is left to its watcher."""
        with self._broadcast_lock, contextlib.suppress(OSError):
            for channel in self._channels.values():
                channel.send(message)

    @contextlib.contextmanager
    def on_all_ranks(self, command: messages.Message) -> Iterator[None]:
        """Has the other ranks run a command while the block does the same on rank 0.

        It then waits for their answers, and raises if any of them failed.
        """
        with self._command_lock:
            self.broadcast(command)
            try:
                yield
            finally:
                answers = [self._answers.get() for _ in self._channels]
        for rank, done in sorted(answers, key=lambda answer: answer[0]):
            if done.failure:
                error_type = StartupError if done.is_fatal else RankError
                raise error_type(f"On rank {rank}: {done.failure}")

    def build(
        self, runner_config: RunnerConfig, checkpoint: Checkpoint, hardware: Hardware
    ) -> "LeaderRunner":
        """Builds each rank's shard of a native model."""
        with self.on_all_ranks(messages.Build(runner_config)):
            runner = runner_config.build(checkpoint, hardware, self.shard)
        kind = AsyncLeaderRunner if isinstance(runner, AsyncRunner) else LeaderRunner
        return kind(runner, self, hardware)

    def close(self) -> None:
        """Ends the other ranks, and takes back their share of the cores."""
        self._launcher.expect_exit()
        for channel in self._channels.values():
            channel.socket.shutdown(socket.SHUT_RDWR)
        distributed.destroy_process_group()
        torch.set_num_threads(self._num_threads)
        self._launcher.wait()

    def _spawn_followers(self, port: int) -> None:
        tp_size = self.shard.tp_size
        for rank in range(1, tp_size):
            place = Placement(rank, tp_size, rank, tp_size, "127.0.0.1", port)
            self._launcher.spawn(rank, follower_command(place, None, None))

    def _accept_followers(self, listener: socket.socket, seconds: float) -> dict[int, RankChannel]:
        """Waits until every other rank has connected, and returns their channels by rank."""
        channels: dict[int, RankChannel] = {}
        tp_size, deadline = self.shard.tp_size, time.monotonic() + seconds
        logger.info("Waiting for the other ranks, of %d in all", tp_size)
        listener.settimeout(1)
        while missing := set(range(1, tp_size)) - channels.keys():
            if time.monotonic() > deadline or self._launcher.any_exited():
                raise StartupError(f"Rank {min(missing)} never joined. See its log.")
            with contextlib.suppress(TimeoutError):
                connection = listener.accept()[0]
                connection.settimeout(10)  # it may be a health check, which sends nothing
                channel = RankChannel(connection)
                join = channel.receive()
                if not isinstance(join, messages.Join):
                    continue
                if join.tp_size == tp_size and 0 < join.rank < tp_size:
                    connection.settimeout(None)
                    channels[join.rank] = channel
        return channels

    def _on_message(self, rank: int, message: messages.Message) -> None:
        if not isinstance(message, messages.Done):
            abort_group(f"Rank {rank} sent {type(message).__name__}, which is no answer")
        self._answers.put((rank, message))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise StartupError(
            f"Cannot listen for the other ranks on port {port}, the one after MASTER_PORT: "
            f"{error.strerror}. Choose another MASTER_PORT."
        ) from None


def _create_store(host: str, tp_size: int) -> TCPStore:
    """Starts torch's rendezvous store on a socket of ours.

    torch's own would be open to the network, even for ranks on one host.
    """
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        tp_size,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # which in torch 2.6 cannot take a socket
    )


class LeaderRunner:
    """Wraps rank 0's runner, and has the other ranks repeat each call on their shards."""

    def __init__(self, own: SizedRunner, group: TpGroup, hardware: Hardware) -> None:
        self.own = own
        self._group = group
        self.block_size, self.shares_blocks = own.block_size, own.shares_blocks
        self.long_rope_after = own.long_rope_after
        # The ranks on a host share its memory, whereas each GPU has its own.
        self._num_sharing = group.num_local if hardware.device.type == "cpu" else 1
        self.bytes_per_sequence = own.bytes_per_sequence * self._num_sharing

    @property
    def bytes_per_block(self) -> dict[PagedCache, int]:
        return {kind: size * self._num_sharing for kind, size in self.own.bytes_per_block.items()}

    @property
    def cache_groups(self) -> Sequence[CacheGroup]:
        return self.own.cache_groups

    def allocate(self, cache_groups: Sequence[CacheGroup]) -> None:
        with self._group.on_all_ranks(messages.Allocate(list(cache_groups))):
            self.own.allocate(cache_groups)

    def set_mixed_precision(self, is_on: bool) -> None:
        assert isinstance(self.own, NativeRunner)
        with self._group.on_all_ranks(messages.SetMixedPrecision(is_on)):
            self.own.set_mixed_precision(is_on)

    def load_adapter(self, folder: Path) -> Lora:
        assert isinstance(self.own, NativeRunner)
        lora = self.own.load_adapter(folder)
        command = messages.LoadAdapter(str(folder.absolute()), lora.digest, list(self.own.adapters))
        with self._group.on_all_ranks(command):
            return lora

    def run(self, plan: StepPlan) -> Logits:
        return self._step(plan, self.own.run)

    def _step(self, plan: StepPlan, on_rank_0: Callable[[StepPlan], T]) -> T:
        self._group.broadcast(messages.Run(list(plan)))
        try:
            return on_rank_0(plan)
        except Exception as error:  # the others are then stuck in an all-reduce
            abort_group(f"A step failed on rank 0 with {describe(error)}")


class AsyncLeaderRunner(LeaderRunner):
    """For a rank 0 that samples on its device. Only it embeds, so only it needs PENDING's value."""

    def submit(self, plan: StepPlan) -> Step:
        assert isinstance(self.own, AsyncRunner)
        return self._step(plan, self.own.submit)
