"""Runs the server: opens the port, loads the model, serves, and drains on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import uvicorn
import uvloop

from rollserve.artifacts.locate import Deployment
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.server import cloudwatch
from rollserve.server.api_key import ApiKey
from rollserve.server.app import create_app
from rollserve.server.connection import IDLE_SECONDS, ConnectionPool
from rollserve.server.metrics import metrics
from rollserve.server.models import Models
from rollserve.server.supervisor import DRAIN_SECONDS, Supervisor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    also_port: int | None  # a second port, skipped if it is in use
    roots: Sequence[Path]  # from which models may be loaded
    api_key: ApiKey | None
    cloudwatch_namespace: str | None


def run(deployment: Deployment | None, options: Options) -> None:
    """Serve until told to stop. Raises StartupError if the deployment's model does not load."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(_listen(options.host, options.port))]
        if options.also_port and options.also_port != options.port:
            with contextlib.suppress(StartupError):
                listeners.append(stack.enter_context(_listen(options.host, options.also_port)))
        uvloop.run(_serve(deployment, options, listeners))


async def _serve(
    deployment: Deployment | None, options: Options, listeners: list[socket.socket]
) -> None:
    began = time.monotonic()
    host, port = listeners[0].getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    others = "".join(f" and port {other.getsockname()[1]}" for other in listeners[1:])
    logger.info("Listening on %s%s%s", url, others, " with an API key" if options.api_key else "")

    models = Models(Supervisor(deployment) if deployment else None, options.roots)
    settings = deployment.settings if deployment else Settings()
    server = uvicorn.Server(
        uvicorn.Config(
            create_app(models, options.api_key),
            http=ConnectionPool(settings).protocol(),
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + 3,  # for clients that have stopped reading
        )
    )
    # uvicorn raises a signal again once it has drained, which must not skip our cleaning up.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)

    def announce() -> None:
        gc.collect()
        gc.freeze()  # so that no later collection walks all that start-up has made
        logger.info("Ready in %.1f s at %s", time.monotonic() - began, url)

    async def supervise() -> None:
        if models.first is None:
            return announce()
        try:
            await models.first.run(announce)
        except Exception:
            server.should_exit = True
            raise

    async def limit_the_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(0.1)
        if count := models.num_calls:
            logger.info("Stopping, with %d s for %d requests to finish", DRAIN_SECONDS, count)
        await asyncio.sleep(DRAIN_SECONDS)
        supervising.cancel()  # which ends each reply that is left with an error in its own framing
        await models.stop()

    supervising = asyncio.create_task(supervise())
    background = [asyncio.create_task(limit_the_drain())]
    if options.cloudwatch_namespace:
        background.append(asyncio.create_task(_write_metrics(options.cloudwatch_namespace, models)))
    try:
        await server.serve(listeners)
    finally:
        for task in (*background, supervising):
            task.cancel()
        await models.stop()
        with contextlib.suppress(asyncio.CancelledError):
            await supervising


async def _write_metrics(namespace: str, models: Models) -> None:
    lines = metrics.cloudwatch = cloudwatch.EmbeddedMetrics(namespace)
    while True:
        try:
            await asyncio.sleep(cloudwatch.PERIOD_SECONDS)
        finally:  # and a last time, as the server stops
            lines.flush(models.gauges())


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
