"""The worker's main(). Its arguments are the descriptors of sockets from and to the front."""

import gc
import logging
import os
import sys
import threading
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from rollserve import worker_state
from rollserve.artifacts.scratch import Scratch
from rollserve.config import hosting_standards
from rollserve.config.entry_point import has_own_code
from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.config.torchserve import ModelArchive
from rollserve.errors import StartupError, describe, is_out_of_memory
from rollserve.ipc import wire
from rollserve.ipc.stats import monitor
from rollserve.logs import configure_logging
from rollserve.report import reporter
from rollserve.resources import visible_gpus
from rollserve.worker import heartbeat, loading, old_tokenizer_api
from rollserve.worker.async_driver import drive_concurrently
from rollserve.worker.call_queue import CallQueue
from rollserve.worker.calls import start_thread
from rollserve.worker.djl import DjlHandler
from rollserve.worker.front_channel import FrontChannel, exit_now
from rollserve.worker.handler import Handler
from rollserve.worker.lockstep import (
    LockstepHandler,
    LockstepRanks,
    launch_variables,
    run_follower_loop,
)
from rollserve.worker.serial_driver import SerialDriver
from rollserve.worker.step_driver import drive_steps
from rollserve.worker.torchserve.handler import TorchServeHandler

logger = logging.getLogger("rollserve.worker")

# In objects. At the usual 700, importing torch and transformers spends half a second collecting.
_GC_THRESHOLD_WHILE_LOADING = 200_000


def main() -> None:
    configure_logging()
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD_WHILE_LOADING)
    threading.excepthook = _on_thread_failure
    front = FrontChannel(*map(int, sys.argv[1:]))
    load = front.receive()
    assert isinstance(load, wire.Load)
    Scratch.parent = load.scratch
    reporter.connect(load.reports, lambda report: front.send(wire.Progress(report)))
    queue, lockstep_calls = CallQueue(front.send), SimpleQueue[wire.Lockstep]()
    threading.Thread(
        target=_listen, args=(front, queue, lockstep_calls), name="rollserve-front", daemon=True
    ).start()
    try:
        place, settings = Placement.from_launcher(os.environ), Settings.parse(load.properties)
        ranks = None if place else _start_ranks(load, settings)
        handler = _load(load, settings)
        if "torch" in sys.modules and visible_gpus():  # only now, as a handler may first fork
            from rollserve.loading.hardware import require_working_cuda

            require_working_cuda()
        lost = [a["name"] for a in load.adapters if not _register(handler, a, load, settings)]
        if ranks and not worker_state.built_in_batch:  # or else our engine has taken them over
            handler = LockstepHandler(handler, ranks)
    except BaseException as error:
        if not isinstance(error, StartupError):
            logger.exception("The handler failed to load")
        front.send(wire.LoadFailed(describe(error), is_out_of_memory(error)))
        exit_now(1)
    # A full collection would otherwise walk the million objects that torch and transformers have
    # made, and stop every reply for a third of a second.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*thresholds)
    front.send(_ready(handler, lost, settings))
    if place and place.rank:
        run_follower_loop(handler, lockstep_calls.get, queue)
    monitor.publish = lambda progress: front.send(wire.Stepped(progress))
    monitor.reach = lambda *fields: front.send(wire.Reached(*fields))
    monitor.one_message = front.one_message
    start_thread(partial(heartbeat.beat, queue))
    if isinstance(handler, DjlHandler) and handler.mode == "async":
        drive_concurrently(handler, queue)
    drive_steps(handler, queue)
    SerialDriver(handler, queue).serve()


def _start_ranks(load: wire.Load, settings: Settings) -> LockstepRanks | None:
    tp_size = settings.tensor_parallel_degree or len(visible_gpus())
    is_own = has_own_code(Path(load.model_dir), settings)
    if not (settings.is_mpi and is_own):
        return None
    os.environ.update(launch_variables(max(tp_size, 1)))  # which a lone rank may read too
    return LockstepRanks(tp_size, load) if tp_size > 1 else None


def _load(load: wire.Load, settings: Settings) -> Handler:
    loading.enter(model_dir := Path(load.model_dir))
    worker_state.properties = load.properties | {"model_dir": str(model_dir)}
    old_tokenizer_api.restore_when_imported()
    if mark := hosting_standards.mark_of(model_dir, os.environ):
        from rollserve.worker.hosting.handler import load_handler  # which brings in FastAPI

        handler = load_handler(model_dir, mark, settings, _placement(load, settings))
        handler.warm_up(load.properties)
        return handler
    if not settings.entry_point and (archive := ModelArchive.find(model_dir)):
        return TorchServeHandler(model_dir, archive, settings)
    code = loading.find_code(model_dir, settings)
    if code.kind == "script":
        from rollserve.worker.toolkit.handler import ToolkitHandler  # which brings in Pillow

        return ToolkitHandler(code.module, model_dir, settings)
    handler = DjlHandler(code, settings, _placement(load, settings))
    handler.warm_up(load.properties)
    return handler


def _placement(load: wire.Load, settings: Settings) -> dict[str, str]:
    """Returns the properties that tell a handler where it runs."""
    model_dir = Path(load.model_dir)
    gpus, place = visible_gpus(), Placement.from_launcher(os.environ)
    device_id = (place.local_rank if place else 0) if gpus else -1
    placement = {"model_dir": str(model_dir), "device_id": str(device_id)}
    if tp_size := place.tp_size if place else settings.tensor_parallel_degree:
        placement["tensor_parallel_degree"] = str(tp_size)
    elif "tensor_parallel_degree" in load.properties and has_own_code(model_dir, settings):
        placement["tensor_parallel_degree"] = str(len(gpus) or 1)  # which is what `max` means
    return placement


def _ready(handler: Handler, lost_adapters: list[str], settings: Settings) -> wire.Ready:
    djl = handler if isinstance(handler, DjlHandler) else None
    # A `handle` of the user's is sent every body as it came, unless the settings ask for sessions.
    front_has_sessions = (djl and djl.ends_in_built_in) or settings.enable_stateful_sessions
    return wire.Ready(
        lost_adapters,
        may_repeat=bool(djl and djl.is_ours),
        answers_ping=bool(djl and djl.answers_ping),
        handler_has_sessions=worker_state.has_session_manager or not front_has_sessions,
    )


def _register(
    handler: Handler, adapter: dict[str, str], load: wire.Load, settings: Settings
) -> bool:
    """Registers an adapter at start-up, and returns whether that worked.

    On a restart a failure is only logged: an adapter whose files have since gone must not keep the
    model down.
    """
    try:
        if isinstance(handler, DjlHandler):
            handler.register(adapter)
            logger.info("Adapter %s is loaded", adapter["name"])
            return True
        if settings.lora_adapters:
            raise StartupError("This kind of handler takes none. Unset option.lora_adapters.")
        # Neither TorchServe nor a toolkit gives an adapters/ folder any meaning.
        logger.info("%s is left to the handler", adapter["src"])
    except Exception as error:
        message = f"Cannot load adapter {adapter['name']}. {describe(error)}"
        if not load.is_restart:
            raise StartupError(message) from error
        logger.error("%s", message)
    return False


def _listen(
    front: FrontChannel, queue: CallQueue, lockstep_calls: SimpleQueue[wire.Lockstep]
) -> None:
    while True:
        match front.receive():
            case wire.Call() as call:
                queue.add(call)
            case wire.Lockstep() as message:
                lockstep_calls.put(message)
            case wire.Cancel(call_id):
                queue.cancel(call_id)


def _on_thread_failure(failure: threading.ExceptHookArgs) -> None:
    logger.error(
        "Thread %s failed", failure.thread and failure.thread.name, exc_info=failure.exc_value
    )
    # Short of one of our threads, the worker would look healthy and never answer again.
    if failure.thread and failure.thread.name.startswith("rollserve-"):
        exit_now(1)
