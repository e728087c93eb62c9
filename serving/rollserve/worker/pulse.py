"""Tells the front that this worker is alive, and what it has been busy with since when."""

import time
from typing import NoReturn

from rollserve import wire
from rollserve.vitals import monitor
from rollserve.worker.tickets import Inbox


def beat(inbox: Inbox) -> NoReturn:
    while True:
        now = time.monotonic()
        engines = [engine.vitals() for engine in list(monitor.engines)]
        since = min(filter(None, (inbox.handler_lock.busy_since, inbox.loop_seen)), default=None)
        inbox.send(wire.Pulse(now, engines, since))
        time.sleep(wire.PULSE_SECONDS)
