"""The `/models` routes, by which SageMaker runs a multi-model endpoint."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, PositiveInt

from rollserve.server.bodies import read_fields
from rollserve.server.errors import RefusalError
from rollserve.server.invocation import Invocation
from rollserve.server.models import Models
from rollserve.server.supervisor import Supervisor


class ModelFields(BaseModel):
    model_name: Annotated[str, Field(min_length=1)]
    url: Annotated[str, Field(min_length=1, description="A folder or an archive on the server")]


def model_routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/models", tags=["Multi-model"])

    def describe(name: str) -> dict[str, Any]:
        supervisor = models.find(name)
        deployment = supervisor.deployment
        source = deployment.model_dir or deployment.settings.model_id
        return {
            "modelName": name,
            "modelUrl": models.loaded[name].url if name in models.loaded else str(source),
            "status": {"serving": "READY", "failed": "FAILED"}.get(supervisor.state, "PENDING"),
        }

    @router.post("")
    async def load(request: Request) -> dict[str, str]:
        """Loads `url` as `model_name`, both in JSON or in the query. Answers after the proof."""
        try:
            fields = ModelFields.model_validate(await read_fields(request))
        except (RefusalError, ValueError):
            message = 'Send {"model_name": NAME, "url": FOLDER}, both of them text.'
            raise RefusalError(400, "BadRequestException", message) from None
        await models.load(fields.model_name, fields.url)
        return {"status": f'Model "{fields.model_name}" registered.'}

    @router.get("")
    async def list_models(next_page_token: str = "", limit: PositiveInt = 100) -> dict[str, Any]:
        """Lists the models by name.

        A page's token is its last name, so loading a model does not shift the next page.
        """
        names = [*models.loaded, *(models.first.deployment.names[:1] if models.first else ())]
        rest = sorted(name for name in names if name > next_page_token)
        more = {"nextPageToken": rest[limit - 1]} if len(rest) > limit else {}
        return {"models": list(map(describe, rest[:limit])), **more}

    @router.post("/{name:path}/invoke")
    async def invoke(name: str, request: Request) -> Response:
        """Serves a request as `/invocations` does, on the named model."""
        return Invocation(models.find(name), "/invocations", request.headers)

    @router.get("/{name:path}")
    async def get(name: str) -> list[dict[str, Any]]:
        """Describes a model as LMI does: as a list of one workflow, which has that one model."""
        model = describe(name) | _details(models.find(name))
        model["loadedAtStartup"] = name not in models.loaded
        return [{"workflowName": name, "models": [model]}]

    @router.delete("/{name:path}")
    async def unload(name: str) -> dict[str, str]:
        """Unloads a model. Answers once its memory is free."""
        await models.unload(name)
        return {"status": f'Model or workflow "{name}" unregistered'}

    return router


def _details(supervisor: Supervisor) -> dict[str, Any]:
    settings, replicas = supervisor.deployment.settings, supervisor.replicas
    groups: dict[str, list[dict[str, Any]]] = {}  # of workers, by their first GPU
    for replica in replicas:
        workers = groups.setdefault(
            replica.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0], []
        )
        if worker := replica.worker:
            status = "READY" if replica.state == "serving" else "UNLOADING"
            workers.append(
                {"id": worker.pid, "startTime": worker.started.isoformat(), "status": status}
            )
    is_healthy = all(replica.state == "serving" for replica in replicas)
    statuses = {"serving": "Healthy" if is_healthy else "Unhealthy", "failed": "FAILED"}
    return {
        "batchSize": settings.batch_size or supervisor.batch_size,
        "maxBatchDelayMillis": settings.max_batch_delay,
        "maxIdleSeconds": 0,  # a worker is never stopped for being idle
        "queueSize": settings.job_queue_size,
        "requestInQueue": max(0, supervisor.num_calls - supervisor.batch_size * len(replicas)),
        "status": statuses.get(supervisor.state, "PENDING"),
        "workerGroups": [
            {
                "device": {
                    "deviceType": "gpu" if gpu else "cpu",
                    "deviceId": int(gpu) if gpu.isdigit() else -1,
                },
                "minWorkers": len(workers),
                "maxWorkers": len(workers),
                "workers": workers,
            }
            for gpu, workers in groups.items()
        ],
    }
