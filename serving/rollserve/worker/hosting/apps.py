"""Builds the FastAPI apps that hold the user's handlers and middleware, with AWS's own library."""

import inspect
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rollserve.config import hosting_standards, vllm_container
from rollserve.config.hosting_standards import INVOCATION_HANDLER, PING_HANDLER, VARIABLES
from rollserve.errors import StartupError, describe
from rollserve.messages.input import ROUTE

BuiltIn = Callable[[Request], Response]


class Apps(NamedTuple):
    requests: FastAPI
    # Apart from the middleware, by which callers could otherwise throttle the health check.
    ping: FastAPI | None
    answers_invocations: bool  # by a handler of the user's


def build_apps(model_dir: Path, built_in: BuiltIn) -> Apps | None:
    """Runs the user's code, and returns None if it has no handler and no middleware.

    `built_in` answers each request that the user's code does not.
    """
    script = hosting_standards.script_of(model_dir, os.environ)
    if os.getenv(hosting_standards.FILE_NAME) and not script.is_file():
        raise StartupError(f"{hosting_standards.FILE_NAME} names {script}, which does not exist.")
    os.environ[hosting_standards.FOLDER] = str(hosting_standards.folder_of(model_dir, os.environ))
    sys.path.insert(0, str(script.parent))
    with _keeping_log_level():
        from model_hosting_container_standards import sagemaker
        from model_hosting_container_standards.common.handler import handler_registry

    _require_functions(sagemaker.SageMakerFunctionLoader.get_function_loader())
    app = FastAPI(openapi_url=None)
    app.add_middleware(_Rerouting)
    _add_vllms_middleware(app)
    sagemaker.bootstrap(app)
    ping, invoke = map(handler_registry.get_handler, ("ping", "invoke"))
    if not (ping or invoke or len(app.user_middleware) > 1 or invocation_route()):
        return None

    @app.post("/{route:path}")
    async def answer(request: Request) -> Response:
        await request.body()
        return built_in(request)

    if not ping:
        return Apps(app, None, bool(invoke))
    ping_app = FastAPI(openapi_url=None)
    ping_app.add_api_route("/ping", ping, response_model=None)
    ping_app.state = app.state
    return Apps(app, ping_app, bool(invoke))


def invocation_route() -> str | None:
    """Returns the route that stands in for `/invocations`, if a variable gives a path."""
    named = os.getenv(INVOCATION_HANDLER, "")
    return named if named.startswith("/") else None


class _Rerouting:
    """Gives a request the path that `route=` has named, after the throttle as in that container."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope[ROUTE]
        await self._app({**scope, "path": route, "raw_path": route.encode()}, receive, send)


def _require_functions(loader: Any) -> None:
    """Raises unless each variable names a function. The library would serve without middleware."""
    for name in filter(os.getenv, VARIABLES):
        named = os.environ[name]
        if (
            named.startswith("/")
            and ":" not in named
            and name in (PING_HANDLER, INVOCATION_HANDLER)
        ):
            continue
        try:
            if loader.load_function(named) is None:
                raise ValueError("it is no function")
        except Exception as error:
            raise StartupError(
                f"{name}={named} cannot be loaded ({describe(error)}). "
                "Give model:FUNCTION, FILE.py:FUNCTION or MODULE:FUNCTION."
            ) from None


def _add_vllms_middleware(app: FastAPI) -> None:
    """Adds the class or the async function that vLLM's `--middleware` names."""
    if not (named := os.getenv(vllm_container.MIDDLEWARE)):
        return
    try:
        middleware: Any = pkgutil.resolve_name(named)
        if isinstance(middleware, type):
            app.add_middleware(cast(Any, middleware))
        elif inspect.iscoroutinefunction(middleware):
            app.middleware("http")(middleware)
        else:
            raise TypeError("it is neither a class nor an async function")
    except Exception as error:
        raise StartupError(
            f"{vllm_container.MIDDLEWARE}={named} cannot be loaded ({describe(error)}). "
            "Give MODULE.NAME."
        ) from None


@contextmanager
def _keeping_log_level() -> Iterator[None]:
    """Undoes the library's import, which sets every logger of the process to log only errors."""
    root = logging.getLogger()
    root_level, levels = root.level, {handler: handler.level for handler in root.handlers}
    yield
    root.setLevel(root_level)
    for handler, level in levels.items():
        handler.setLevel(level)
