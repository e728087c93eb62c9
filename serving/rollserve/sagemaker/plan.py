"""What a deployment asks of SageMaker: the arguments of its model, its config and its component.

Each starts as a copy of the one that it replaces, so an update also keeps the fields for which
`deploy` has no option, such as data capture and network isolation.
"""

import logging
import re
from copy import deepcopy
from typing import Any

from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.locate import is_s3
from rollserve.artifacts.s3 import bucket_and_key
from rollserve.errors import ToolError
from rollserve.sagemaker import hosts, variables
from rollserve.sagemaker.existing import Existing
from rollserve.sagemaker.options import Options
from rollserve.sagemaker.resources import (
    ATTEMPT_TAG,
    COMPONENT_TAG,
    CREATED_BY_TAG,
    ENDPOINT_TAG,
    UPLOAD_TAG,
    Json,
    container_of,
    model_data_of,
    name_prefix,
)

logger = logging.getLogger(__name__)

_STARTUP_TIMEOUT = 1200
_LOAD_TIMEOUT = "ContainerStartupHealthCheckTimeoutInSeconds"
_DOWNLOAD_TIMEOUT = "ModelDataDownloadTimeoutInSeconds"
_ASYNC_CALLS = 32  # a default batch
_ASYNC_VARIABLES = {
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "1024",
    "PREDICT_TIMEOUT": "3600",  # or the watchdog would take a long call for a stall
}
_MODEL_SOURCES = ("ModelDataUrl", "ModelDataSource", "ModelPackageName")
_MOST_TAGS = 50
_AN_UPLOAD = re.compile(r"s3://.+/rollserve/[^/]+/[0-9a-f]{12}/model\.tar\.gz")


class Plan:
    """The options merged with what exists. Constructing it validates it, and changes nothing."""

    def __init__(self, options: Options, existing: Existing, attempt: str) -> None:
        self.options, self.existing, self.attempt = options, existing, attempt
        self._old_container = old = container_of(existing.model)
        unique = f"{name_prefix(options.name)}-{attempt}"
        self.config_name = unique if existing.endpoint else options.name
        self.model_name = unique if options.component else self.config_name
        self.multi_model = options.multi_model or old.get("Mode") == "MultiModel"
        self.is_async = bool(options.async_output or existing.config.get("AsyncInferenceConfig"))
        self.kms_key: str | None = options.kms_key or existing.config.get("KmsKeyId")

        old_role = existing.model.get("ExecutionRoleArn") or existing.config.get("ExecutionRoleArn")
        self.image: str = options.image or old.get("Image", "")
        self.role: str = options.role or old_role or ""
        self.instance_type: str = options.instance_type or existing.variant.get("InstanceType", "")
        self._check_complete()
        hosts.check_image(self.image, self.instance_type)

        # Another deployment's upload is copied, since that one deletes it when it is updated.
        is_anothers = _AN_UPLOAD.fullmatch(options.model or "") and options.model != existing.upload
        self.upload = self._upload_uri() if options.local or is_anothers else None
        self.container = self._container()
        self.model = self._model()
        self.config = self._config()
        self.specification = self._specification() if options.component else {}
        if len(self.model_tags) > _MOST_TAGS:
            raise ToolError(f"With rollserve's own, there are over {_MOST_TAGS} tags. Give fewer.")

    @property
    def source(self) -> str | None:
        """Where the model can be read before anything is uploaded."""
        inherited = model_data_of(self.container) or variables.model_id_in(self.environment)
        return self.options.model or inherited

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.container["Environment"])

    @property
    def variant(self) -> Json:
        return dict(self.config["ProductionVariants"][0])

    @property
    def tags(self) -> dict[str, str]:
        ours = {ENDPOINT_TAG: self.options.name, ATTEMPT_TAG: self.attempt}
        return {CREATED_BY_TAG: "rollserve"} | self.existing.tags | self.options.tags | ours

    @property
    def model_tags(self) -> dict[str, str]:
        uris = (model_data_of(self.container), *self.environment.values())
        upload = self.upload or (self.existing.upload if self.existing.upload in uris else None)
        return self.tags | _given({COMPONENT_TAG: self.options.component, UPLOAD_TAG: upload})

    @property
    def changes_endpoint(self) -> bool:
        """Whether the endpoint needs a new config, which a change to a component seldom does."""
        counts = ("InitialInstanceCount",)
        return (
            self.options.instances not in (None, self.existing.instances)
            or _without(self.variant, counts) != _without(self.existing.variant, counts)
            or self.kms_key != self.existing.config.get("KmsKeyId")
        )

    def how_to_call(self) -> str:
        if self.is_async:
            return "Call it with boto3's invoke_endpoint_async."
        which = " --target-model ARCHIVE" if self.multi_model else ""
        which += f" --component {self.options.component}" if self.options.component else ""
        return f"Try: rollserve invoke {self.options.name} Hello{which}"

    def _check_complete(self) -> None:
        options, old = self.options, self._old_container
        needed = {
            "MODEL": options.model or (old and "ModelPackageName" not in old),
            "--image": self.image,
            "--role": self.role,
            "--instance-type": self.instance_type,
        }
        if missing := [option for option, value in needed.items() if not value]:
            raise ToolError(
                f"Give {', '.join(missing)}, which there is no deployment of "
                f"{options.component or options.name} to inherit from. If you meant to update "
                "one, check its name and --region."
            )
        if options.multi_model and old and old.get("Mode") != "MultiModel":
            raise ToolError(
                f"{options.name} serves one model, and its callers name none. Leave out "
                "--multi-model, or choose another --name."
            )
        model = options.model
        if self.multi_model and model and (not is_s3(model) or is_archive(model)):
            raise ToolError("--multi-model takes the s3:// prefix that the archives are under.")

    def _upload_uri(self) -> str:
        bucket = self.options.bucket or bucket_and_key(self.existing.upload or "")[0]
        if not (bucket or self.options.local):
            bucket = bucket_and_key(self.options.model or "")[0]
        if not bucket:
            raise ToolError(f"{self.options.model} must be uploaded. Say where, with --bucket.")
        bucket = bucket.removeprefix("s3://").rstrip("/")
        return f"s3://{bucket}/rollserve/{self.options.name}/{self.attempt}/model.tar.gz"

    def _timeouts(self) -> dict[str, int]:
        startup = self.existing.component.get("Specification", {}).get("StartupParameters", {})
        old = startup if self.options.component else self.existing.variant
        return {
            key: self.options.startup_timeout or old.get(key, _STARTUP_TIMEOUT)
            for key in (_LOAD_TIMEOUT, _DOWNLOAD_TIMEOUT)
        }

    def _container(self) -> Json:
        options, container = self.options, self._old_container
        inherited = container.get("Environment", {})
        if model := self.upload or options.model:
            container = _without(container, _MODEL_SOURCES) | self._model_source(model)
            # The same Hub id again keeps its pinned revision.
            if is_s3(model) or model != variables.model_id_in(inherited):
                inherited = variables.without_model(inherited)
                inherited |= {} if is_s3(model) else {"HF_MODEL_ID": model}
            if not is_s3(model):
                logger.info("No folder is named %s, so it is taken for a Hub id", model)
        timeout = {"MODEL_LOADING_TIMEOUT": str(self._timeouts()[_LOAD_TIMEOUT])}
        defaults = timeout | (_ASYNC_VARIABLES if self.is_async else {})
        merged = defaults | inherited | (timeout if options.startup_timeout else {})
        environment = variables.with_options(merged, options)
        has_model = model_data_of(container) or variables.model_id_in(environment)
        if variables.model_id_in(merged) and not has_model:
            raise ToolError("--unset would leave no model to serve. Give MODEL instead.")
        return container | {"Image": self.image, "Environment": environment}

    def _model_source(self, model: str) -> Json:
        if not is_s3(model):
            return {}
        if is_archive(model):
            return {"ModelDataUrl": model}
        prefix = model.removesuffix("/") + "/"
        if self.multi_model:
            return {"ModelDataUrl": prefix, "Mode": "MultiModel"}
        source = {"S3Uri": prefix, "S3DataType": "S3Prefix", "CompressionType": "None"}
        return {"ModelDataSource": {"S3DataSource": source}}

    def _vpc(self) -> Json | None:
        options, existing = self.options, self.existing
        old = (existing.config if options.component else existing.model).get("VpcConfig", {})
        vpc = {
            "Subnets": options.subnets or old.get("Subnets", []),
            "SecurityGroupIds": options.security_groups or old.get("SecurityGroupIds", []),
        }
        if any(vpc.values()) and not all(vpc.values()):
            raise ToolError("A VPC needs both --subnet and --security-group. Give the other too.")
        is_changed = any(set(ids) != set(old.get(key, ())) for key, ids in vpc.items())
        if options.component and existing.endpoint and is_changed:
            raise ToolError(
                f"All components of {options.name} share its VPC, so one cannot change it. Leave "
                "out --subnet and --security-group, or choose another --name."
            )
        return vpc if all(vpc.values()) else None

    def _model(self) -> Json:
        model = _without(self.existing.model, ("Containers", "InferenceExecutionConfig"))
        if self.existing.config.get("EnableNetworkIsolation"):
            model["EnableNetworkIsolation"] = True
        ours = {"ExecutionRoleArn": self.role, "PrimaryContainer": self.container}
        return model | ours | _given({"VpcConfig": self._vpc()})

    def _config(self) -> Json:
        options = self.options
        config: Json = deepcopy(self.existing.config) | {"ProductionVariants": [self._variant()]}
        config |= _given({"KmsKeyId": self.kms_key})
        if options.component and not self.existing.endpoint:
            config |= _given({"ExecutionRoleArn": self.role, "VpcConfig": self._vpc()})
        if self.is_async:
            new = {"ClientConfig": {"MaxConcurrentInvocationsPerInstance": _ASYNC_CALLS}}
            output = config.setdefault("AsyncInferenceConfig", new).setdefault("OutputConfig", {})
            output |= _given({"KmsKeyId": options.kms_key})
            if path := (options.async_output or "").removesuffix("/"):
                output |= {"S3OutputPath": path, "S3FailurePath": f"{path}/failures"}
        return config

    def _variant(self) -> Json:
        options, old = self.options, self.existing.variant
        variant = _without(old, ("InferenceAmiVersion", "VolumeSizeInGB"))
        count = options.instances or self.existing.instances or 1
        variant |= {"InstanceType": self.instance_type, "InitialInstanceCount": count}
        ami = hosts.ami_for(self.image, self.instance_type, old.get("InferenceAmiVersion"))
        variant |= _given({"InferenceAmiVersion": ami, "VolumeSizeInGB": self._volume_size()})
        if not old:
            variant["VariantName"] = "AllTraffic"
            if not (self.is_async or self.multi_model):  # which SageMaker routes in its own way
                variant["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
        if not options.component:
            return variant | {"ModelName": self.model_name} | self._timeouts()
        if not old or options.instances not in (None, self.existing.instances):
            # A rolling update starts a copy before it stops one, and may need an instance for it.
            scaling = old.get("ManagedInstanceScaling", {})
            most = max(count + 1, scaling.get("MaxInstanceCount", 0))
            limits = {"Status": "ENABLED", "MinInstanceCount": count, "MaxInstanceCount": most}
            variant["ManagedInstanceScaling"] = scaling | limits
        return variant

    def _volume_size(self) -> int | None:
        options, old = self.options, self.existing.variant
        if not hosts.has_local_disk(self.instance_type):
            return options.volume_size or old.get("VolumeSizeInGB")
        if options.volume_size:
            raise ToolError(
                f"{self.instance_type} has local NVMe storage, whose size is fixed. Leave out "
                "--volume-size."
            )
        if options.kms_key:
            logger.warning(
                "--kms-key does not cover the local NVMe storage of %s, which its hardware "
                "encrypts.",
                self.instance_type,
            )
        is_same = self.instance_type == old.get("InstanceType")
        return old.get("VolumeSizeInGB") if is_same else None

    def _specification(self) -> Json:
        options = self.options
        old = self.existing.component.get("Specification", {})
        gpus, cpus = "NumberOfAcceleratorDevicesRequired", "NumberOfCpuCoresRequired"
        share = old.get("ComputeResourceRequirements", {}) | _given(
            {gpus: options.gpus, cpus: options.cpus, "MinMemoryRequiredInMb": options.memory}
        )
        if "MinMemoryRequiredInMb" not in share:
            raise ToolError("A new component needs --memory: the MB to reserve for each copy.")
        if hosts.has_gpu(self.instance_type):
            if "AcceleratorPartitionType" not in share:
                share.setdefault(gpus, 1)
        elif options.gpus:
            raise ToolError(f"{self.instance_type} has no GPU. Give --cpus in place of --gpus.")
        elif cpus not in share:
            raise ToolError(f"On {self.instance_type}, a component needs --cpus for each copy.")
        else:
            share.pop(gpus, None)
        return _without(old, ("Container",)) | {
            "ModelName": self.model_name,
            "StartupParameters": self._timeouts(),
            "ComputeResourceRequirements": share,
        }


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _without(fields: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}
