"""Creates or updates an endpoint, and undoes every step if one fails or Ctrl-C is pressed."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from uuid import uuid4

from botocore.exceptions import BotoCoreError, ClientError

from rollserve.artifacts.locate import is_s3
from rollserve.errors import ToolError
from rollserve.sagemaker import uploads
from rollserve.sagemaker.cloudwatch import log_group, log_tail
from rollserve.sagemaker.deletion import delete_model
from rollserve.sagemaker.existing import read_existing
from rollserve.sagemaker.options import Options
from rollserve.sagemaker.plan import Plan
from rollserve.sagemaker.resources import (
    ATTEMPT_TAG,
    ENDPOINT_TAG,
    UPLOAD_TAG,
    Json,
    Kind,
    Resources,
    display_name,
    failure_of,
    status_of,
    tag_list,
)

logger = logging.getLogger(__name__)

# SageMaker takes a batch of 5% to 50% of the copies. There are no alarms to wait for in between.
_ROLLING_UPDATE = {
    "RollingUpdatePolicy": {
        "MaximumBatchSize": {"Type": "CAPACITY_PERCENT", "Value": 25},
        "WaitIntervalInSeconds": 0,
    }
}


class Rollout:
    """One run of `deploy`. Constructing it reads and validates, and `run` makes the changes."""

    def __init__(self, resources: Resources, options: Options) -> None:
        self._resources, self._options = resources, options
        self._existing = read_existing(resources, options)
        self.plan = Plan(options, self._existing, attempt=uuid4().hex[:12])
        if uri := self.plan.upload or (options.model if is_s3(options.model or "") else None):
            uploads.check_bucket(resources, uri, to_write=self.plan.upload is not None)
        self._began = time.time()
        # Each is added before its call is made, since a call that raises may have succeeded at AWS.
        self._undo_steps: list[Callable[[], None]] = []

    def run(self) -> None:
        """Returns once the new model is in service, and what it replaced has been deleted."""
        plan, options = self.plan, self._options
        logger.info("Deploying %s on %s", plan.image, plan.instance_type)
        try:
            self._upload()
            self._create("model", plan.model_name, plan.model_tags, **plan.model)
            if plan.changes_endpoint:
                self._create("endpoint_config", plan.config_name, plan.tags, **plan.config)
                self._deploy_endpoint()
            if options.component:
                self._deploy_component(options.component)
        except BaseException as failure:
            self._undo(failure)
            raise
        name = options.component or options.name
        logger.info("%s is in service. %s", name, plan.how_to_call())
        try:
            self._tag_what_was_updated()
            self._delete_what_was_replaced()
        except (BotoCoreError, ClientError) as error:
            raise ToolError(
                f"{name} is updated and in service, but its new tags were not set, or its old "
                f"model, config or upload is left: {error}"
            ) from None

    def _upload(self) -> None:
        if not (uri := self.plan.upload):
            return
        local, model = self._options.local, str(self._options.model)
        with (
            uploads.packed(local, self.plan.environment) if local else nullcontext(model) as source
        ):
            self._undo_steps.append(partial(uploads.delete_upload, self._resources, uri))
            uploads.upload(self._resources, source, uri, self.plan.kms_key)

    def _create(self, kind: Kind, name: str, tags: dict[str, str], **arguments: Any) -> None:
        logger.info("Creating the %s %s", display_name(kind), name)
        self._undo_steps.append(partial(self._delete_if_new, kind, name))
        try:
            self._resources.call("create", kind, name, Tags=tag_list(tags), **arguments)
        except ClientError as error:
            if advice := uploads.advice_on_access(str(error)):
                raise ToolError(f"{error}{advice}") from None
            raise

    def _deploy_endpoint(self) -> None:
        name, config = self._options.name, self.plan.config_name
        if self._existing.endpoint:
            self._check_unchanged("endpoint", name, self._existing.endpoint)
            logger.info("Updating %s, which keeps serving meanwhile", name)
            self._undo_steps.append(self._restore_endpoint)
            self._update_endpoint(config, keep_count=self._options.instances is None)
        else:
            self._create("endpoint", name, self.plan.tags, EndpointConfigName=config)
        self._require_serving("endpoint", name, config)

    def _update_endpoint(self, config: str, *, keep_count: bool) -> None:
        arguments: Json = {"EndpointConfigName": config, "RetainAllVariantProperties": True}
        if not keep_count:
            excluded = [{"VariantPropertyType": "DesiredInstanceCount"}]
            arguments["ExcludeRetainedVariantProperties"] = excluded
        if self._existing.endpoint.get("LastDeploymentConfig"):  # its canary and its alarms
            arguments["RetainDeploymentConfig"] = True
        self._resources.call("update", "endpoint", self._options.name, **arguments)

    def _deploy_component(self, name: str) -> None:
        plan, copies = self.plan, self._options.copies
        if self._existing.component:
            self._check_unchanged("inference_component", name, self._existing.component)
            logger.info("Updating %s, which keeps serving meanwhile", name)
            self._undo_steps.append(partial(self._restore_component, name))
            self._update_component(name, plan.specification, copies)
        else:
            self._create(
                *("inference_component", name, plan.tags),
                EndpointName=self._options.name,
                VariantName=plan.variant["VariantName"],
                Specification=plan.specification,
                RuntimeConfig={"CopyCount": copies or 1},
            )
        self._require_serving("inference_component", name, plan.model_name)

    def _update_component(self, name: str, specification: Json, copies: int | None) -> None:
        """Replaces the copies a few at a time. With `copies` None, their number stays."""
        policy = self._existing.component.get("LastDeploymentConfig") or _ROLLING_UPDATE
        arguments = {"Specification": specification, "DeploymentConfig": policy}
        if copies is not None:
            arguments["RuntimeConfig"] = {"CopyCount": copies}
        self._resources.call("update", "inference_component", name, **arguments)

    def _check_unchanged(self, kind: Kind, name: str, before: Json) -> None:
        """Refuses to overwrite a deployment that was made while we checked and uploaded."""
        if _in_use(self._resources.describe(kind, name)) != _in_use(before):
            raise ToolError(f"Someone else has just changed {name}. Check it, and deploy again.")

    def _require_serving(self, kind: Kind, name: str, wanted: str) -> None:
        about = self._resources.wait(kind, name)
        status, reason = status_of(about), failure_of(about)
        # After a failed update SageMaker says InService too, with the old config or model.
        if status == "InService" and _in_use(about) == wanted:
            return
        state = "was rolled back, and serves as before" if status == "InService" else f"is {status}"
        group = log_group(self._options.name, None if kind == "endpoint" else name)
        tail = log_tail(self._resources, group, self._began)
        raise ToolError(f"{name} {state}: {reason}{uploads.advice_on_access(reason)}{tail}")

    def _undo(self, failure: BaseException) -> None:
        if not self._undo_steps:
            return
        name = self._options.name
        # Never advise deleting an endpoint that was serving before.
        remedy = f"rollserve {'status' if self._existing.endpoint else 'delete'} {name}"
        logger.error("%s", str(failure) or "Interrupted")  # now, as undoing takes minutes
        logger.warning("Undoing. If this is cut short, run: %s", remedy)
        try:
            for step in reversed(self._undo_steps):
                step()
        except (BotoCoreError, ClientError, ToolError) as error:  # it must not hide `failure`
            logger.error("%s. Part of it is left, and may be billed. Run: %s", error, remedy)

    def _delete_if_new(self, kind: Kind, name: str) -> None:
        about = self._resources.describe(kind, name)
        if self._resources.tags(kind, about).get(ATTEMPT_TAG) == self.plan.attempt:
            self._resources.delete(kind, name)

    def _restore_endpoint(self) -> None:
        """Waits for the update, which SageMaker cannot cancel, and reverses it if it succeeded."""
        name, old = self._options.name, self._existing
        about = self._resources.wait("endpoint", name)
        if _in_use(about) == self.plan.config_name and status_of(about) != "Failed":
            logger.info("Returning %s to the config %s", name, _in_use(old.endpoint))
            self._update_endpoint(old.endpoint["EndpointConfigName"], keep_count=True)
            self._require_restored("endpoint", name, old.endpoint)
            if self._options.instances not in (None, old.instances):
                count = {"VariantName": old.variant["VariantName"]}
                count["DesiredInstanceCount"] = old.instances
                self._resources.sagemaker.update_endpoint_weights_and_capacities(
                    EndpointName=name, DesiredWeightsAndCapacities=[count]
                )
                self._resources.wait("endpoint", name)
        elif status_of(about) == "UpdateRollbackFailed":  # so both fleets may still be in use
            raise ToolError(f"SageMaker could not roll {name} back")

    def _restore_component(self, name: str) -> None:
        old = self._existing.component
        if _in_use(self._resources.wait("inference_component", name)) == self.plan.model_name:
            logger.info("Returning %s to the model %s", name, _in_use(old))
            specification = {k: v for k, v in old["Specification"].items() if k != "Container"}
            copies = old["RuntimeConfig"]["DesiredCopyCount"] if self._options.copies else None
            self._update_component(name, specification, copies)
            self._require_restored("inference_component", name, old)

    def _require_restored(self, kind: Kind, name: str, before: Json) -> None:
        """Raises if the new config or model is still in use, so that it is not deleted."""
        about = self._resources.wait(kind, name)
        if _in_use(about) != _in_use(before):
            raise ToolError(f"{name} still runs the new deployment: {failure_of(about)}")

    def _tag_what_was_updated(self) -> None:
        tags = self._options.tags | {ENDPOINT_TAG: self._options.name}
        if self._existing.component:
            self._resources.add_tags("inference_component", self._existing.component, tags)
        if self._existing.endpoint:
            # One component's tags, such as its team, are not its neighbours'.
            shared = {ENDPOINT_TAG: self._options.name} if self._options.component else tags
            self._resources.add_tags("endpoint", self._existing.endpoint, shared)

    def _delete_what_was_replaced(self) -> None:
        resources, endpoint = self._resources, self._options.name
        old_config = self._existing.endpoint.get("EndpointConfigName")
        if old_config and self.plan.changes_endpoint:
            config = resources.describe("endpoint_config", old_config)
            if resources.is_ours("endpoint_config", config, endpoint):
                resources.delete("endpoint_config", old_config)
        model = resources.describe("model", self._existing.model_name)
        if resources.is_ours("model", model, endpoint):
            delete_model(resources, model, keep_upload=self.plan.model_tags.get(UPLOAD_TAG))


def _in_use(about: Json) -> str | None:
    """Returns the name of an endpoint's config, or of a component's model."""
    name = about.get("EndpointConfigName") or about.get("Specification", {}).get("ModelName")
    return str(name) if name else None
