"""The FastAPI app and its routes. Every route that generates calls a model's one handler."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from rollserve.api_formats import api_format_of
from rollserve.config.settings import Settings
from rollserve.server import openapi
from rollserve.server.adapters import adapter_routes
from rollserve.server.api_key import ApiKey
from rollserve.server.errors import RefusalError
from rollserve.server.invocation import HttpReply, Invocation, ask_handler_for_health
from rollserve.server.management import model_routes
from rollserve.server.metrics import metrics
from rollserve.server.middleware import RequestContext, RequestMiddleware
from rollserve.server.models import Models
from rollserve.server.other_apis import (
    anthropic_routes,
    openai_routes,
    pooling_routes,
    tgi_info,
    tgi_routes,
)
from rollserve.server.runtime import TARGET_MODEL, runtime_routes

_HEALTH = {
    "loading": (503, "Loading"),
    "serving": (200, "Healthy"),
    "restarting": (200, "Restarting"),
    "failed": (503, "Failed"),
}


def create_app(models: Models, api_key: ApiKey | None) -> FastAPI:
    app = FastAPI(title="rollserve", version=version("rollserve"), redoc_url=None)
    app.add_middleware(RequestMiddleware, api_key=api_key)

    def invocation(request: Request, route: str) -> Response:
        name = request.query_params.get("model_name") or request.headers.get("model_name")
        supervisor = models.find(name or request.headers.get(TARGET_MODEL))
        return Invocation(supervisor, route, request.headers)

    @app.get("/ping")
    @app.post("/ping")
    async def ping(request: Request) -> Response:
        """Answers 200 while requests will be served, including a restart that they wait for."""
        if models.first is None:
            return JSONResponse({})
        is_up = models.first.state == "serving" and models.first.answers_ping
        if is_up and (own := await ask_handler_for_health(models.first, request)):
            return own
        code, status = _HEALTH[models.first.state]
        deployment = models.first.deployment
        health = {"status": status}
        return JSONResponse(health if deployment.archive else {deployment.names[0]: health}, code)

    @app.get("/info")
    async def info(model_name: str | None = None) -> Response:
        """Reports how the model is served, and each candidate tried, with its proof's result."""
        supervisor = models.find(model_name)
        about: dict[str, Any] = {"version": app.version, "state": supervisor.state}
        report = supervisor.report
        if len(supervisor.replicas) > 1:
            about["replicas"] = [replica.state for replica in supervisor.replicas]
        if report is None:
            return JSONResponse(about)
        return JSONResponse(
            about | msgspec.to_builtins(report) | tgi_info(report, supervisor.deployment.settings)
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    @app.get("/server/metrics", response_class=PlainTextResponse)
    async def scrape() -> Response:
        """Returns the metrics in Prometheus's format. The second path is LMI's."""
        return Response(metrics.exposition(models.gauges()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/execution-parameters")
    async def execution_parameters() -> dict[str, Any]:
        """Returns the limits that SageMaker's Batch Transform should use.

        It asks for one record per call, since megabytes of prompts would outlast its time limit.
        """
        settings = models.first.deployment.settings if models.first else Settings()
        calls = min(
            models.first.batch_size if models.first else settings.max_rolling_batch_size, 100
        )
        megabytes = min(6, 100 // calls, settings.max_request_size >> 20)  # 100 in all, at most
        return {
            "MaxConcurrentTransforms": calls,
            "BatchStrategy": "SINGLE_RECORD",
            "MaxPayloadInMB": max(megabytes, 1),
        }

    @app.post("/invocations")
    async def invocations(request: Request) -> Response:
        """SageMaker's route. The body picks the schema, by `inputs`, `messages` or `prompt`."""
        return invocation(request, "/invocations")

    @app.post("/predictions/{model:path}")
    async def predictions(model: str, request: Request) -> Response:
        """Serves a request as `/invocations` does, on the named model."""
        return Invocation(models.find(model), "/invocations", request.headers)

    @app.exception_handler(RefusalError)
    async def refuse(request: Request, error: RefusalError) -> Response:
        RequestContext.of(request.scope).cause = error.cause
        return HttpReply.refusing(error, api_format_of(request.url.path, "rolling")).as_response()

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return await refuse(request, RefusalError(400, "BadRequestException", message))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        kind = "MethodNotAllowed" if error.status_code == 405 else "ResourceNotFound"
        message = f"There is no {request.method} {request.url.path}. /docs lists the routes."
        reply = await refuse(request, RefusalError(error.status_code, f"{kind}Exception", message))
        reply.headers.update(error.headers or {})
        return reply

    app.include_router(openai_routes(models, invocation))
    app.include_router(pooling_routes(invocation))
    app.include_router(anthropic_routes(invocation))
    app.include_router(tgi_routes(models, invocation))
    adapters = adapter_routes(models)
    app.include_router(adapters)
    app.include_router(adapters, prefix="/models/{model}")
    app.include_router(model_routes(models))
    app.include_router(runtime_routes(models))
    openapi.describe_bodies(app, models.first.deployment.settings if models.first else Settings())
    return app
