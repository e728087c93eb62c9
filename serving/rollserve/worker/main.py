"""The worker's main(). Its one argument is the descriptor of a socket to the front."""

import logging
import os
import socket
import sys
import threading
from pathlib import Path
from typing import NoReturn

from rollserve import wire
from rollserve.errors import StartupError, describe, is_out_of_memory
from rollserve.logs import configure_logging
from rollserve.report import journal
from rollserve.worker.calls import Calls
from rollserve.worker.handler import Handler

logger = logging.getLogger("rollserve.worker")


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._reader = self._socket.makefile("rb")
        self._writing = threading.Lock()

    def receive(self) -> wire.ToWorker:
        (size,) = wire.LENGTH.unpack(self._read(wire.LENGTH.size))
        return wire.to_worker.decode(self._read(size))

    def send(self, message: wire.ToFront) -> None:
        data = wire.encode(message)
        try:
            with self._writing:
                self._socket.sendall(data)
        except ConnectionError:
            _exit(0)

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ConnectionError:
            data = b""
        if len(data) < size:  # the front has gone, by whatever means, and no worker outlives it
            _exit(0)
        return data


def main() -> None:
    configure_logging()
    threading.excepthook = _on_thread_failure
    channel = Channel(int(sys.argv[1]))
    load = channel.receive()
    assert isinstance(load, wire.Load)
    journal.connect(load.reports, lambda report: channel.send(wire.Progress(report)))
    calls = Calls(channel.send)
    threading.Thread(
        target=_listen, args=(channel, calls), name="rollserve-front", daemon=True
    ).start()
    try:
        handler = Handler.load(Path(load.model_dir), load.properties)
    except BaseException as error:
        if not isinstance(error, StartupError):
            logger.exception("The handler failed to load")
        channel.send(wire.LoadFailed(describe(error), is_out_of_memory(error)))
        _exit(1)
    channel.send(wire.Ready())
    calls.serve(handler)


def _listen(channel: Channel, calls: Calls) -> None:
    while True:
        match channel.receive():
            case wire.Call() as call:
                calls.add(call)
            case wire.Cancel(call_id):
                calls.cancel(call_id)


def _on_thread_failure(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    # Short of one of our threads, the worker would look healthy and never answer again.
    if failure.thread and failure.thread.name.startswith("rollserve-"):
        _exit(1)


def _exit(status: int) -> NoReturn:
    """Leave at once: a handler may be in the middle of anything, or have threads of its own."""
    sys.stdout.flush()
    os._exit(status)
