"""The process of a rank other than 0. It ends when rank 0 does, for whatever reason."""

import gc
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import msgspec
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from rollserve.artifacts.fetch import fetch_sources
from rollserve.backends.native.lora import Lora
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.shard import Shard
from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.distributed import messages
from rollserve.distributed.launcher import abort_group
from rollserve.distributed.messages import RankChannel
from rollserve.distributed.runner_config import AutoTpRunnerConfig, RunnerConfig
from rollserve.errors import StartupError, describe, is_fatal
from rollserve.kernels.cpu import host
from rollserve.loading.context import SizedRunner
from rollserve.loading.deployed import Deployed
from rollserve.loading.hardware import Hardware
from rollserve.logs import configure_logging
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.decoded import open_checkpoint

logger = logging.getLogger(__name__)


def main() -> None:
    configure_logging()
    place, model_dir, model_id = msgspec.json.decode(
        sys.argv[1], type=tuple[Placement, str | None, str | None]
    )
    run_follower(place, model_dir, model_id)


def run_follower(place: Placement, model_dir: str | None, model_id: str | None) -> NoReturn:
    """Joins rank 0's group, and runs its commands for as long as it lives."""
    channel = _connect(place)
    channel.send(messages.Join(place.rank, place.tp_size))
    inbox: SimpleQueue[messages.Message] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()

    init = inbox.get()
    assert isinstance(init, messages.InitGroup)
    settings = Settings.parse(init.settings | {"model_id": model_id})
    hardware = Hardware.detect(settings, place.local_rank)
    store = TCPStore(place.address, init.store_port, place.tp_size)
    messages.init_process_group(store, place.rank, place.tp_size, channel, hardware.device)
    shard = Shard(place.rank, place.tp_size, distributed.all_reduce)
    follower = _Follower(shard, hardware.shared_by(place.num_local), model_dir, settings)
    while True:
        if done := follower.execute(inbox.get()):
            channel.send(done)


def _connect(place: Placement) -> RankChannel:
    """Connects to rank 0, retrying while that starts, or is replaced, on another host."""
    parent = os.getppid()
    while os.getppid() == parent:
        try:
            connection = socket.create_connection((place.address, place.port), timeout=5)
        except OSError:
            time.sleep(0.5)
        else:
            connection.settimeout(None)
            return RankChannel(connection)
    sys.exit(0)


def _listen(channel: RankChannel, inbox: SimpleQueue[messages.Message]) -> None:
    """Queues rank 0's messages. As a thread, it can exit the process even during a collective."""
    while command := channel.receive():
        inbox.put(command)
    os._exit(0)


class _Follower:
    """One rank's shard of the model, and the adapters that it holds."""

    _runner: SizedRunner

    def __init__(
        self, shard: Shard, hardware: Hardware, model_dir: str | None, settings: Settings
    ) -> None:
        """With no `model_dir` it is on rank 0's host, and reads the very same files."""
        self._shard, self._hardware = shard, hardware
        self._model_dir, self._settings = model_dir, settings
        self._prepared: dict[str, str] = {}
        self._adapters: dict[bytes, Lora] = {}

    def execute(self, command: messages.Message) -> messages.Done | None:
        """Runs one of rank 0's commands, and returns the answer if it takes one."""
        try:
            match command:
                case messages.Run(plan):
                    self._runner.run(plan)
                    return None
                case messages.Build(runner_config):
                    self._build(runner_config)
                case messages.Allocate(cache_groups):
                    self._runner.allocate(cache_groups)
                case messages.SetMixedPrecision(is_on):
                    assert isinstance(self._runner, NativeRunner)
                    self._runner.set_mixed_precision(is_on)
                case messages.LoadAdapter(source, digest, keep):
                    assert isinstance(self._runner, NativeRunner)
                    self._adapters = {k: v for k, v in self._adapters.items() if k in keep}
                    lora = self._runner.load_adapter(Path(source))
                    if lora.digest != digest:
                        raise StartupError(f"{source} holds other weights than on rank 0.")
                    self._adapters[digest] = lora
        except Exception as error:
            match command:  # in these, rank 0 is waiting for us in a collective
                case messages.Run() | messages.Build(AutoTpRunnerConfig()):
                    abort_group(f"Rank {self._shard.rank} failed with {describe(error)}")
            return messages.Done(describe(error), is_fatal(error))
        return messages.Done()

    def _build(self, runner_config: RunnerConfig | AutoTpRunnerConfig) -> None:
        vars(self).pop("_runner", None)
        gc.collect()  # frees the last candidate's weights before the next loads its own
        checkpoint, hardware = self._checkpoint(runner_config), self._hardware
        if checkpoint.fingerprint != runner_config.fingerprint:
            raise StartupError(f"{checkpoint.folder} holds another model than rank 0 has.")
        if isinstance(runner_config, RunnerConfig):
            self._runner = runner_config.build(checkpoint, hardware, self._shard)
        else:
            self._runner = runner_config.runner(runner_config.load(checkpoint, hardware), hardware)
        host.dismiss_openmp_threads()
        host.keep_freed_memory()

    def _checkpoint(self, runner_config: RunnerConfig | AutoTpRunnerConfig) -> Checkpoint:
        """Opens rank 0's folder or, on another host, fetches the same model."""
        theirs = Path(runner_config.folder)
        if self._model_dir is None:
            return open_checkpoint(theirs)
        settings = self._settings
        if theirs.parent.name == "snapshots":  # in the Hub's cache, under its commit
            settings = settings.model_copy(update={"revision": theirs.name})
        sources = fetch_sources(settings, Path(self._model_dir))
        return Deployed(sources, settings, self._prepared).whole
