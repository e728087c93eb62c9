"""The routes. Every one that generates goes to the same handler."""

from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from rollserve.server.invocation import Invocation, Reply
from rollserve.server.runtime import runtime_routes
from rollserve.server.supervisor import Supervisor

_HEALTH = {
    "loading": (503, "Loading"),
    "serving": (200, "Healthy"),
    "restarting": (200, "Restarting"),
    "failed": (503, "Failed"),
}


def create_app(supervisor: Supervisor, model_names: Sequence[str]) -> FastAPI:
    app = FastAPI(title="rollserve", version=version("rollserve"), redoc_url=None)

    @app.get("/ping")
    @app.post("/ping")
    async def ping() -> Response:
        """200 while requests will be answered, which includes a restart that they wait out."""
        code, status = _HEALTH[supervisor.state]
        return JSONResponse({model_names[0]: {"status": status}}, code)

    @app.get("/info")
    async def info() -> Response:
        """How the model is served, and each way that was tried, with the result of its proof."""
        about = {"version": app.version, "state": supervisor.state}
        return JSONResponse(about | (msgspec.to_builtins(supervisor.report) or {}))

    @app.post("/invocations")
    async def invocations(request: Request) -> Response:
        """SageMaker's route. The body picks the schema: `inputs` is LMI's, `prompt` OpenAI's."""
        return Invocation(supervisor, "/invocations", request.headers)

    @app.post("/predictions/{model:path}")
    async def predictions(model: str, request: Request) -> Response:
        """As `/invocations`, for a model by name."""
        if model not in model_names:
            message = f"Model or workflow not found: {model}. Use {' or '.join(model_names)}."
            return Reply.error(404, "ModelNotFoundException", message).as_response()
        return Invocation(supervisor, "/invocations", request.headers)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        """OpenAI's completions."""
        return Invocation(supervisor, "/v1/completions", request.headers)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        kind = "MethodNotAllowed" if error.status_code == 405 else "ResourceNotFound"
        message = f"There is no {request.method} {request.url.path}. /docs lists the routes."
        reply = Reply.error(error.status_code, f"{kind}Exception", message)
        reply.headers.update(error.headers or {})
        return reply.as_response()

    app.include_router(runtime_routes(supervisor))
    return app
