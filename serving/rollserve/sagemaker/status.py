"""Gathers what an endpoint is doing, for `rollserve status`.

Of the container's variables it gives only the names, since any value may be a secret.
"""

from collections.abc import Iterator

from rollserve.logs import hide_secrets
from rollserve.sagemaker.resources import (
    Json,
    Resources,
    container_of,
    model_data_of,
    status_of,
)
from rollserve.sagemaker.variables import model_id_in

# The keys of the lists whose entries `describe` shows under a heading each.
_SECTIONS = {"variants": "Variant", "components": "Component", "pending_update": "Updating to"}


def endpoint_status(resources: Resources, name: str) -> Json:
    """Returns the endpoint's state as JSON. A key that does not apply has None or []."""
    if not (endpoint := resources.describe("endpoint", name)):
        raise resources.no_such_endpoint(name)
    config = resources.describe("endpoint_config", endpoint.get("EndpointConfigName"))
    variants = _variants(resources, config, endpoint)
    has_components = not any(variant.get("image") for variant in variants)
    components = resources.components(name) if has_components else []
    capture = config.get("DataCaptureConfig", {})
    output = config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    return {
        "name": name,
        "status": status_of(endpoint),
        "failure_reason": endpoint.get("FailureReason"),
        "last_modified": endpoint["LastModifiedTime"].isoformat(timespec="seconds"),
        "config": endpoint.get("EndpointConfigName"),
        "made_by_deploy": resources.is_ours("endpoint", endpoint, name),
        "kms_key": config.get("KmsKeyId"),
        "data_capture": capture.get("DestinationS3Uri") if capture.get("EnableCapture") else None,
        "async_output": output.get("S3OutputPath"),
        "variants": variants,
        "components": [_component(resources, component) for component in components],
        "pending_update": _pending_update(resources, endpoint),
    }


def describe(status: Json, indent: str = "") -> Iterator[str]:
    """Yields a status as aligned lines of text, without the keys that do not apply."""
    for key, value in status.items():
        if value in (None, []):
            continue
        if key in _SECTIONS:
            for entry in value if isinstance(value, list) else [value]:
                rest = dict(entry)
                yield f"{indent}{_SECTIONS[key]} {rest.pop('name', None) or rest.pop('config')}"
                yield from describe(rest, f"{indent}  ")
        else:
            text = ", ".join(value) if isinstance(value, list) else value
            text = ("yes" if text else "no") if isinstance(text, bool) else text
            yield f"{indent + key.replace('_', ' '):<22}{text}"


def _pending_update(resources: Resources, endpoint: Json) -> Json | None:
    pending = endpoint.get("PendingDeploymentSummary")
    if not pending or status_of(endpoint) == "Creating":
        return None
    config = resources.describe("endpoint_config", pending["EndpointConfigName"])
    started = pending.get("StartTime")
    return {
        "config": pending["EndpointConfigName"],
        "started": started and started.isoformat(timespec="seconds"),
        "variants": _variants(resources, config, pending),
    }


def _variants(resources: Resources, config: Json, summary: Json) -> list[Json]:
    """Joins a config's variants with their live counts. Either side may be missing."""
    configured, live = (
        {variant["VariantName"]: variant for variant in side.get("ProductionVariants", ())}
        for side in (config, summary)
    )
    return [
        {
            "name": name,
            "instance_type": configured.get(name, {}).get("InstanceType"),
            "instances": live.get(name, {}).get("CurrentInstanceCount"),
            "desired_instances": live.get(name, {}).get("DesiredInstanceCount"),
            **_model(resources, configured.get(name, {}).get("ModelName")),
        }
        for name in configured | live
    ]


def _component(resources: Resources, name: str) -> Json:
    about = resources.describe("inference_component", name)
    specification, copies = about.get("Specification", {}), about.get("RuntimeConfig", {})
    share = specification.get("ComputeResourceRequirements", {})
    return {
        "name": name,
        "status": status_of(about),
        "failure_reason": about.get("FailureReason"),
        "copies": copies.get("CurrentCopyCount"),
        "desired_copies": copies.get("DesiredCopyCount"),
        "gpus": share.get("NumberOfAcceleratorDevicesRequired"),
        "cpus": share.get("NumberOfCpuCoresRequired"),
        "memory_mb": share.get("MinMemoryRequiredInMb"),
        "adapter_of": specification.get("BaseInferenceComponentName"),
        **_model(resources, specification.get("ModelName")),
    }


def _model(resources: Resources, name: str | None) -> Json:
    model = resources.describe("model", name)
    container = container_of(model)
    variables = container.get("Environment", {})
    model_id = model_id_in(variables)
    return {
        "image": container.get("Image"),
        "model_id": model_id and hide_secrets(model_id),
        "model_data": model_data_of(container),
        "variables": sorted(variables),
        "subnets": model.get("VpcConfig", {}).get("Subnets", []),
    }
