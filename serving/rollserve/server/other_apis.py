"""OpenAI's, Anthropic's, vLLM's and TGI's routes. Those with a body go to the one handler."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from rollserve.api_formats import POOLING_ROUTES, tgi_error
from rollserve.config.settings import Settings
from rollserve.protocols.schema import MAX_SEQUENCES, MAX_STOP_STRINGS
from rollserve.report import Report
from rollserve.server.errors import RefusalError
from rollserve.server.models import Models

Invoke = Callable[[Request, str], Response]


def openai_routes(models: Models, invoke: Invoke) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    _forward(router, invoke, "/v1/chat/completions", "Chat")
    _forward(router, invoke, "/v1/completions", "Complete a text")
    _forward(router, invoke, "/v1/responses", "Chat, by the Responses API")
    _forward(router, invoke, "/v1/embeddings", "Embed texts, with a model that does so")

    @router.get("/v1/models")
    async def list_served(model_name: str | None = None) -> dict[str, Any]:
        """Lists the model and its adapters, which are the values that `model` may take."""
        supervisor = models.find(model_name)
        deployment, settings = supervisor.deployment, supervisor.deployment.settings
        base = (
            settings.served_model_name or settings.model_id or Path(deployment.model_dir or "").name
        )
        entry = {"object": "model", "created": 0, "owned_by": "rollserve"}
        adapters = [{"id": name, **entry, "parent": base} for name in sorted(supervisor.adapters)]
        return {"object": "list", "data": [{"id": base, **entry}, *adapters]}

    @router.get("/v1/models/{name:path}")
    async def describe_served(name: str) -> dict[str, Any]:
        for entry in (await list_served())["data"]:
            if entry["id"] == name:
                return dict(entry)
        message = f"There is no model {name}. GET /v1/models lists them."
        raise RefusalError(404, "ModelNotFoundException", message)

    return router


def pooling_routes(invoke: Invoke) -> APIRouter:
    router = APIRouter(tags=["vLLM"])
    for route in POOLING_ROUTES:
        _forward(router, invoke, route, f"{route.rpartition('/')[2].title()}, with a classifier")
    return router


def anthropic_routes(invoke: Invoke) -> APIRouter:
    router = APIRouter(tags=["Anthropic"])
    _forward(router, invoke, "/v1/messages", "Chat, by the Messages API")
    _forward(router, invoke, "/v1/messages/count_tokens", "Count a chat's tokens")
    return router


def tgi_routes(models: Models, invoke: Invoke) -> APIRouter:
    router = APIRouter(tags=["TGI"])
    _forward(router, invoke, "/", "Generate, as a stream or not")
    _forward(router, invoke, "/generate", "Generate")
    _forward(router, invoke, "/generate_stream", "Generate, as a stream")
    _forward(router, invoke, "/tokenize", "Tokenize a text")
    _forward(router, invoke, "/chat_tokenize", "Render and tokenize a chat")

    @router.get("/")
    @router.get("/health")
    async def health() -> Response:
        """Answers 200 with no body whenever `/ping` does, and otherwise 503."""
        if models.first and models.first.state not in ("serving", "restarting"):
            return JSONResponse(tgi_error("healthcheck", "unhealthy"), 503)
        return Response()

    return router


def tgi_info(report: Report, settings: Settings) -> dict[str, Any]:
    """The fields of TGI's `/info` that our own report lacks."""
    commit = re.search(r"/snapshots/(\w{40})$", report.folder or "")
    batch_size = report.max_batch_size or settings.max_rolling_batch_size
    max_input_tokens = None
    if report.max_model_len:
        longest = report.max_model_len - 1
        max_input_tokens = min(settings.max_input_tokens or longest, longest)
    return {
        "model_sha": commit[1] if commit else None,
        "model_pipeline_tag": report.task,
        "max_concurrent_requests": settings.job_queue_size + batch_size,
        "max_best_of": MAX_SEQUENCES,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": max_input_tokens,
        "max_total_tokens": report.max_model_len,
        "validation_workers": 1,
        "max_client_batch_size": MAX_SEQUENCES,
        "router": "rollserve",
        "sha": None,
        "docker_label": None,
    }


def _forward(router: APIRouter, invoke: Invoke, route: str, summary: str) -> None:
    async def forward(request: Request) -> Response:
        return invoke(request, route)

    router.add_api_route(route, forward, methods=["POST"], summary=summary)
