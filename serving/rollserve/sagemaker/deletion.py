"""Deletes what `deploy` made for an endpoint or for one of its components, and nothing else."""

import logging
import re

from botocore.exceptions import ClientError

from rollserve.errors import ToolError
from rollserve.sagemaker.resources import (
    COMPONENT_TAG,
    UPLOAD_TAG,
    Json,
    Kind,
    Resources,
    display_name,
    name_of,
    name_prefix,
)
from rollserve.sagemaker.uploads import delete_upload

logger = logging.getLogger(__name__)


def delete_endpoint(resources: Resources, name: str) -> None:
    """Deletes whichever parts exist, so it also completes a deletion that was interrupted."""
    endpoint = resources.describe("endpoint", name)
    config = resources.describe("endpoint_config", endpoint.get("EndpointConfigName"))
    in_use = [variant.get("ModelName") for variant in config.get("ProductionVariants", ())]
    components = resources.components(name) if endpoint and not any(in_use) else []
    _require_ours(resources, "endpoint", endpoint, name)
    for component in components:
        about = resources.describe("inference_component", component)
        _require_ours(resources, "inference_component", about, name)
        in_use.append(about.get("Specification", {}).get("ModelName"))
    configs = _made_for(resources, "endpoint_config", name, [endpoint.get("EndpointConfigName")])
    models = _made_for(resources, "model", name, in_use)
    if not (endpoint or configs or models):
        _require_ours(resources, "model", resources.describe("model", name), name)
        raise resources.no_such_endpoint(name)
    for component in components:
        resources.delete("inference_component", component)
    resources.delete("endpoint", name)
    for about in configs:
        resources.delete("endpoint_config", name_of("endpoint_config", about))
    for about in models:
        delete_model(resources, about)


def delete_component(resources: Resources, endpoint: str, name: str) -> None:
    """Deletes one inference component, with its model and upload. The endpoint stays."""
    component = resources.describe("inference_component", name)
    component = component if component.get("EndpointName") == endpoint else {}
    _require_ours(resources, "inference_component", component, endpoint)
    in_use = component.get("Specification", {}).get("ModelName")
    models = [
        model
        for model in _made_for(resources, "model", endpoint, [in_use])
        if resources.tags("model", model).get(COMPONENT_TAG) == name
    ]
    if not (component or models):
        raise ToolError(
            f"{endpoint} has no component named {name} in {resources.region}. To list them, run: "
            f"rollserve status {endpoint}"
        )
    if component:
        resources.delete("inference_component", name)
    for model in models:
        delete_model(resources, model)
    logger.info("The instances are billed until you run: rollserve delete %s", endpoint)


def delete_model(resources: Resources, model: Json, keep_upload: str | None = None) -> None:
    """Deletes a model that `deploy` made, and its upload unless that is `keep_upload`."""
    upload = resources.tags("model", model).get(UPLOAD_TAG)
    if upload and upload != keep_upload:
        delete_upload(resources, upload)  # first, as the model's tag is the only record of it
    resources.delete("model", name_of("model", model))


def _require_ours(resources: Resources, kind: Kind, about: Json, endpoint: str) -> None:
    if about and not resources.is_ours(kind, about, endpoint):
        raise ToolError(
            f"The {display_name(kind)} {name_of(kind, about)} was not made by `rollserve deploy`, "
            "so nothing was deleted. Delete it with the tool that made it."
        )


def _made_for(
    resources: Resources, kind: Kind, endpoint: str, in_use: list[str | None]
) -> list[Json]:
    """Returns our models or configs for an endpoint, with any that an interruption left behind."""
    prefix = name_prefix(endpoint)
    try:
        listed = resources.names(kind, NameContains=prefix)
    except ClientError as error:
        logger.warning("Cannot look for what an interrupted update may have left: %s", error)
        listed = []
    attempts = [name for name in listed if re.fullmatch(rf"{prefix}-[0-9a-f]{{12}}", name)]
    described = (
        resources.describe(kind, name) for name in dict.fromkeys([endpoint, *in_use, *attempts])
    )
    return [about for about in described if resources.is_ours(kind, about, endpoint)]
