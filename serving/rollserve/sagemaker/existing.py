"""Reads the deployment that `deploy` would update, and refuses one that it cannot update safely."""

from contextlib import suppress
from dataclasses import dataclass, field

from botocore.exceptions import ClientError

from rollserve.errors import ToolError
from rollserve.sagemaker.options import Options
from rollserve.sagemaker.resources import (
    IN_TRANSITION,
    OUR_TAGS,
    UPLOAD_TAG,
    Json,
    Kind,
    Resources,
    arn_of,
    display_name,
    failure_of,
    name_of,
    status_of,
)

_NEW_NAME = "Deploy under another --name, and move your callers to it."


@dataclass(frozen=True)
class Existing:
    """What is deployed now. A part that does not exist is empty."""

    endpoint: Json = field(default_factory=dict)  # as described
    component: Json = field(default_factory=dict)  # as described
    config: Json = field(default_factory=dict)  # the arguments that would create it again
    model: Json = field(default_factory=dict)  # likewise, of the component if one is named
    model_name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)  # the user's own
    upload: str | None = None  # the URI of the archive that `deploy` uploaded for the model

    @property
    def variant(self) -> Json:
        return dict(self.config["ProductionVariants"][0]) if self.config else {}

    @property
    def instances(self) -> int | None:
        """The count that the endpoint has or is heading for, which autoscaling may have set."""
        live: Json = next(iter(self.endpoint.get("ProductionVariants", ())), {})
        count: int | None = live.get("DesiredInstanceCount")
        return count


def read_existing(resources: Resources, options: Options) -> Existing:
    """Returns what is deployed under the options' names, having checked that we may change it."""
    component = resources.describe("inference_component", options.component)
    if component and component["EndpointName"] != options.name:
        raise ToolError(
            f"The inference component {options.component} is on the endpoint "
            f"{component['EndpointName']}. Give that as --name, or choose another --component."
        )
    if not (endpoint := resources.describe("endpoint", options.name)):
        _check_names_are_free(resources, options)
        return Existing()
    _check_may_change(resources, "endpoint", endpoint, options)
    config = resources.describe("endpoint_config", endpoint["EndpointConfigName"])
    variant = _only_variant(options.name, config)
    _check_kind(options, variant, config)
    _check_autoscaling(resources, options, variant)
    model_name = variant.get("ModelName")
    if component:
        _check_may_change(resources, "inference_component", component, options)
        if not (model_name := component.get("Specification", {}).get("ModelName")):
            raise ToolError(
                f"{options.component} is an adapter, or has no single SageMaker model, so "
                "`deploy` cannot update it. Deploy under another --component."
            )
    model = resources.describe("model", model_name)
    if len(model.get("Containers", ())) > 1:
        raise ToolError(f"{options.name} runs several containers, and rollserve one. {_NEW_NAME}")
    model_tags = resources.tags("model", model)
    # A shared config has the tags of whichever component's deployment made it.
    tags = {} if options.component else resources.tags("endpoint_config", config)
    tags |= model_tags
    tags |= resources.tags("endpoint", endpoint) | resources.tags("inference_component", component)
    is_ours = resources.is_ours("model", model, options.name)
    return Existing(
        endpoint=endpoint,
        component=component,
        config=resources.arguments_of("endpoint_config", config),
        model=resources.arguments_of("model", model),
        model_name=model_name,
        tags={key: value for key, value in tags.items() if not key.startswith(("aws:", OUR_TAGS))},
        upload=model_tags.get(UPLOAD_TAG) if is_ours else None,
    )


def _check_names_are_free(resources: Resources, options: Options) -> None:
    kinds: tuple[Kind, ...] = ("endpoint_config", "model")
    for kind in kinds:
        if about := resources.describe(kind, options.name):
            remedy = f"run: rollserve delete {options.name}"
            if not resources.is_ours(kind, about, options.name):
                remedy = "delete it with the tool that made it."
            raise ToolError(
                f"There is already a SageMaker {display_name(kind)} named {options.name}. Choose "
                f"another --name, or {remedy}"
            )


def _check_may_change(resources: Resources, kind: Kind, about: Json, options: Options) -> None:
    name, status = name_of(kind, about), status_of(about)
    if not resources.is_ours(kind, about, options.name):
        if stack := _stack_of(resources, kind, about):
            raise ToolError(
                f"{name} belongs to the CloudFormation stack {stack}, whose next update would "
                f"undo this one. Update the stack instead. Or: {_NEW_NAME}"
            )
        if not options.take_over:
            raise ToolError(
                f"The {display_name(kind)} {name} was not made by `rollserve deploy`. To update "
                "it all the same, add --take-over. Or choose another name."
            )
    if status in IN_TRANSITION:
        raise ToolError(
            f"{name} is {status}. Try again once `rollserve status {options.name}` says InService."
        )
    # An endpoint that is OutOfService, or whose rollback failed, is mended by an update.
    if status == "Failed":
        which = "" if kind == "endpoint" else f" --component {name}"
        raise ToolError(
            f"{name} is Failed, and so cannot be updated: {failure_of(about)} Delete it, and "
            f"deploy again. If `deploy` made it: rollserve delete {options.name}{which}"
        )


def _stack_of(resources: Resources, kind: Kind, about: Json) -> str | None:
    """Returns the name of the CloudFormation stack that manages a resource, if one does."""
    if stack := resources.tags(kind, about).get("aws:cloudformation:stack-name"):
        return stack
    # CloudFormation's schema does not promise that tag on an endpoint.
    with suppress(ClientError, IndexError):  # it is in no stack, or we may not ask
        found = resources.client("cloudformation").describe_stack_resources(
            PhysicalResourceId=arn_of(kind, about)
        )
        return str(found["StackResources"][0]["StackName"])
    return None


def _only_variant(name: str, config: Json) -> Json:
    if not config:
        raise ToolError(
            f"The config of {name} has been deleted, so there is nothing to inherit or to roll "
            f"back to. {_NEW_NAME}"
        )
    variants = [*config["ProductionVariants"], *config.get("ShadowProductionVariants", ())]
    if len(variants) > 1:
        names = ", ".join(variant["VariantName"] for variant in variants)
        raise ToolError(
            f"{name} has several variants ({names}), and an update would leave only one. "
            f"{_NEW_NAME}"
        )
    if "InstanceType" not in variants[0]:
        raise ToolError(f"{name} is serverless, or has several instance types. {_NEW_NAME}")
    return dict(variants[0])


def _check_kind(options: Options, variant: Json, config: Json) -> None:
    """Refuses to turn one kind of endpoint into another, as every caller would then fail."""
    name, has_components = options.name, "ModelName" not in variant
    if options.component and not has_components:
        raise ToolError(
            f"{name} serves a model of its own, so it cannot take inference components. Leave out "
            "--component, or choose another --name."
        )
    if has_components and not options.component:
        raise ToolError(f"{name} serves inference components. Say which, with --component.")
    if options.async_output and not config.get("AsyncInferenceConfig"):
        raise ToolError(f"{name} is a real-time endpoint, and not asynchronous. {_NEW_NAME}")


def _check_autoscaling(resources: Resources, options: Options, variant: Json) -> None:
    if options.instance_type in (None, variant["InstanceType"]):
        return
    target = f"endpoint/{options.name}/variant/{variant['VariantName']}"
    with suppress(ClientError):  # if we may not ask, SageMaker refuses the update itself
        found = resources.client("application-autoscaling").describe_scalable_targets(
            ServiceNamespace="sagemaker", ResourceIds=[target]
        )
        if found["ScalableTargets"]:
            raise ToolError(
                "SageMaker cannot change the instance type of an endpoint that autoscales. "
                f"Deregister the scalable target {target}, deploy, and register it again."
            )
