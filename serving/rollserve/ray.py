"""A Ray Serve application: `serve run rollserve.ray:app model=MODEL replicas=2`.

Each of Ray's replicas is a whole server without a port of its own, so it has every route.
"""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rollserve.artifacts.locate import Deployment
from rollserve.config.settings import LARGE_GPU_STEP, Settings
from rollserve.errors import StartupError
from rollserve.logs import configure_logging
from rollserve.server.api_key import find_api_key
from rollserve.server.app import create_app
from rollserve.server.models import Models
from rollserve.server.supervisor import Supervisor

__all__ = ["app"]


def app(arguments: Mapping[str, Any]) -> Any:
    """Builds the Ray Serve application.

    It takes `model`, `replicas`, and each replica's `cpus` and `gpus`. The rest are settings.
    """
    flags = {name.removeprefix("option."): str(value) for name, value in arguments.items()}
    model = flags.pop("model", None)
    if not model:
        raise StartupError("Give model=, a Hub id, an s3:// URI or a path that every node has.")
    replicas, settings = int(flags.pop("replicas", 1)), Settings.parse(flags)
    gpus, batch_size = float(flags.pop("gpus", 0)), settings.max_rolling_batch_size
    if gpus and "max_rolling_batch_size" not in settings.model_fields_set:
        batch_size = LARGE_GPU_STEP[0]  # at most, as only a replica sees its card
    deployment = serve.deployment(
        _Server,
        name="rollserve",
        num_replicas=replicas,
        # Ray's own default would let only five requests into a batch.
        max_ongoing_requests=2 * batch_size,
        max_queued_requests=settings.job_queue_size,
        ray_actor_options={
            "num_cpus": float(flags.pop("cpus", 1)),
            "num_gpus": gpus,
        },
    )
    if os.path.exists(model):  # noqa: PTH110
        model = os.path.abspath(model)  # noqa: PTH100
    return deployment.bind(model, flags)


class _Server:
    """One of Ray's replicas: a supervisor and the front's ASGI application."""

    async def __init__(self, model: str, flags: dict[str, str]) -> None:  # type: ignore[misc]
        configure_logging()
        deployment = await asyncio.to_thread(Deployment.locate, model, os.environ, flags)
        deployment.configuration.log()
        self._supervisor, ready = Supervisor(deployment), asyncio.Event()
        self._app = create_app(Models(self._supervisor, []), find_api_key(os.environ, deployment))
        self._running = asyncio.create_task(self._supervisor.run(ready.set))
        self._running.add_done_callback(lambda _: ready.set())
        await ready.wait()
        await self.check_health()

    async def __call__(self, request: Request) -> Response:
        return _Delegated(self._app)

    async def check_health(self) -> None:
        if self._running.done():
            self._running.result()
            raise StartupError("No worker will stay up.")

    async def __del__(self) -> None:  # Ray awaits it
        if running := getattr(self, "_running", None):
            running.cancel()
            await asyncio.wait([running])


class _Delegated(Response):
    """A Response that is really an ASGI application. Ray calls it, and streams what it sends."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
