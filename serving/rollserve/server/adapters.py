"""LMI's and SageMaker's routes for LoRA adapters.

The front keeps the list of adapters, so that a restarted worker can load them again.
"""

import asyncio
import json
import os
import time
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, ValidationError

from rollserve.config import vllm_container
from rollserve.config.adapters import Adapter, code_of
from rollserve.ipc import wire
from rollserve.server.adapter_folders import permitted_folder
from rollserve.server.bodies import read_fields
from rollserve.server.errors import RefusalError
from rollserve.server.models import Models
from rollserve.server.pending_call import PendingCall
from rollserve.server.replica import Replica
from rollserve.server.supervisor import Supervisor

_ALIAS = "X-Amzn-SageMaker-Adapter-Alias"
# SageMaker mounts all that it downloads under this, and does not say where an adapter's files go.
_SAGEMAKER_ROOT = Path("/opt/ml")


class AdapterFields(BaseModel):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    src: Annotated[str, Field(min_length=1, description="A folder on the server")]
    preload: bool = True
    pin: bool = False


def adapter_routes(models: Models) -> APIRouter:
    """Returns the adapter routes, for mounting at the root and under `/models/{model}`."""
    router = APIRouter(prefix="/adapters", tags=["LoRA"])
    changing = asyncio.Lock()

    def supervisor_of(request: Request) -> Supervisor:
        supervisor = models.find(request.path_params.get("model"))
        if not supervisor.deployment.settings.lora:
            message = "LoRA is not enabled. Set option.enable_lora=true."
            raise RefusalError(400, "BadRequestException", message)
        return supervisor

    def known(supervisor: Supervisor, name: str) -> Adapter:
        if name not in supervisor.adapters:
            raise RefusalError(404, "ResourceNotFoundException", f"There is no adapter {name}.")
        return supervisor.adapters[name]

    async def change(request: Request, verb: str, name: str | None = None) -> dict[str, str]:
        """Registers, updates or unregisters an adapter on every replica."""
        supervisor = supervisor_of(request)
        if reason := vllm_container.why_adapters_are_fixed(os.environ):
            raise RefusalError(403, "AccessDeniedException", reason)
        fields = {} if verb == "unregister" else await read_fields(request)
        own = supervisor.deployment.model_dir
        roots = (*([own] if own else []), *models.roots, _SAGEMAKER_ROOT)
        async with changing:
            if name is not None:
                adapter = known(supervisor, name)
                if verb == "update":
                    kept = adapter.described() | {"src": adapter.given_src or adapter.src}
                    adapter = await _valid(kept | fields | {"name": name}, roots, adapter)
            else:
                adapter = await _valid(fields, roots)
                if adapter.name in supervisor.adapters:
                    message = (
                        f"Adapter {adapter.name} is already registered. Update it, or delete it."
                    )
                    raise RefusalError(409, "BadRequestException", message)
            # The first replica decides the reply. If another then fails, its worker is killed, so
            # that the next one starts with the new list.
            alive = [replica for replica in supervisor.replicas if replica.state != "failed"]
            first, *others = alive or supervisor.replicas
            await _call(supervisor, first, f"{verb}_adapter", adapter)
            if verb == "unregister":
                supervisor.adapters.pop(adapter.name, None)
            else:
                supervisor.adapters[adapter.name] = adapter
            for replica in others:
                try:
                    await _call(supervisor, replica, f"{verb}_adapter", adapter)
                except RefusalError as refusal:
                    if replica.worker:
                        replica.worker.kill(f"was replaced ({refusal})")
        shown = request.headers.get(_ALIAS) or adapter.name
        return {"status": f"Adapter {shown} {verb.removesuffix('e')}ed"}

    @router.post("")
    async def register(request: Request) -> dict[str, str]:
        """Loads an adapter, from fields in JSON or in the query. Answers once it is loaded."""
        return await change(request, "register")

    @router.get("")
    async def list_adapters(request: Request) -> dict[str, list[dict[str, Any]]]:
        return {
            "adapters": [a.described() for _, a in sorted(supervisor_of(request).adapters.items())]
        }

    @router.post("/{name:path}/update")
    async def update(name: str, request: Request) -> dict[str, str]:
        """Reloads an adapter, from a new `src` if given. If that fails, the old one stays."""
        return await change(request, "update", name)

    @router.get("/{name:path}")
    async def describe(name: str, request: Request) -> dict[str, Any]:
        return known(supervisor_of(request), name).described()

    @router.delete("/{name:path}")
    async def unregister(name: str, request: Request) -> dict[str, str]:
        """Removes an adapter. Requests that are already using it finish."""
        return await change(request, "unregister", name)

    return router


async def _valid(
    fields: dict[str, Any], roots: tuple[Path, ...], old: Adapter | None = None
) -> Adapter:
    """Validates an adapter's fields, and resolves its `src` to a folder within `roots`."""
    try:
        adapter = Adapter(**AdapterFields.model_validate(fields).model_dump())
    except ValidationError as error:
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        raise RefusalError(400, "BadRequestException", message) from None
    if old and not old.roots and adapter.src == old.src:  # which the deployment named
        return adapter
    if "\0" in adapter.src:
        raise RefusalError(400, "BadRequestException", "src has a NUL character. Remove it.")
    folder = await asyncio.to_thread(permitted_folder, adapter.src, roots)
    return adapter._replace(src=folder, given_src=adapter.src, roots=roots)


async def _call(supervisor: Supervisor, replica: Replica, function: str, adapter: Adapter) -> None:
    """Calls one of the handler's adapter functions on a replica, and raises if it fails."""
    pending = PendingCall(
        wire.Call(str(uuid4()), adapter.properties(), [], function, time.monotonic())
    )
    with supervisor.running(pending, replica):
        reply = await pending.head()
    if reply.code >= 300:
        try:
            reason = json.loads(reply.data)["error"]
        except (ValueError, LookupError, TypeError):
            reason = reply.data.decode(errors="replace")
        raise RefusalError(reply.code, "AdapterException", f"Adapter {adapter.name}: {reason}")
    if replica.worker and function != "unregister_adapter" and code_of(adapter.src):
        replica.worker.may_repeat = False  # requests may now run the user's code
