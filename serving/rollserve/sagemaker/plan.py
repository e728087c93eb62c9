"""What a deployment asks of SageMaker: the arguments of its model and its endpoint config."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.gguf_files import is_gguf
from rollserve.artifacts.locate import is_hub_id, is_s3
from rollserve.config.sources import Configuration
from rollserve.errors import ToolError

# SageMaker's default host has a driver too old for today's CUDA, so we name an AMI.
# Each key is the newest CUDA version that its AMI runs.
_AMIS = {
    (12, 2): "al2-ami-sagemaker-inference-gpu-2",
    (12, 4): "al2-ami-sagemaker-inference-gpu-3-1",
    (13, 9): "al2023-ami-sagemaker-inference-gpu-4-1",  # 13.0, which runs later minor versions
}
_ASYNC_PAYLOAD_MB = 1024
_ASYNC_CALLS = 32  # a default batch


@dataclass(frozen=True)
class Plan:
    """The options of `rollserve deploy`, validated on construction."""

    name: str
    model: str  # a folder, an archive, an S3 URI or a Hub id
    image: str
    role: str
    instance_type: str
    instances: int
    environment: dict[str, str]
    startup_timeout: int
    bucket: str | None
    async_output: str | None
    multi_model: bool

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", self.name):
            raise ToolError(f"--name {self.name}: use up to 63 letters, digits and inner hyphens.")
        if not self.role.startswith("arn:"):
            raise ToolError(f"--role {self.role}: give its ARN, arn:aws:iam::ACCOUNT:role/NAME.")
        if self.multi_model and (not is_s3(self.model) or is_archive(self.model)):
            raise ToolError("--multi-model takes the s3:// prefix that the archives are under.")
        if self.async_output and not is_s3(self.async_output):
            raise ToolError(f"--async-output {self.async_output}: give an s3:// prefix.")
        if self.local and not self.bucket:
            raise ToolError(f"{self.model} must be uploaded. Say where, with --bucket.")
        is_file = self.local.is_file() if self.local else is_archive(self.model)
        is_file = is_file or (is_s3(self.model) and is_gguf(self.model))
        if is_file and not self.model.endswith((".tar.gz", ".tgz")):
            raise ToolError(f"{self.model} is not a .tar.gz. Give one, or the model's folder.")
        if not (self.local or is_s3(self.model) or is_hub_id(self.model)):
            raise ToolError(f"{self.model} does not exist, and is not a Hub id or an s3:// URI.")
        if not re.match(r"[^/]+\.[^/]+/", self.image):
            raise ToolError(
                f"--image {self.image} is in no registry. Give what `make push` printed."
            )
        graviton = re.match(r"ml\.[a-z]+\d+g", self.instance_type) is not None
        if self._tag.endswith("cpu") and graviton != ("arm64" in self._tag):
            platform = "linux/arm64" if graviton else "linux/amd64"
            raise ToolError(f"{self.instance_type} needs an image made with PLATFORM={platform}.")
        self.ami()
        configuration = Configuration.gather(None, self.environment)
        configuration.settings()
        configuration.log_warnings()

    @property
    def local(self) -> Path | None:
        """The model's path, if it is on this machine."""
        path = Path(self.model).expanduser()
        return path if path.exists() else None

    @property
    def _tag(self) -> str:
        return self.image.partition("@")[0].rpartition("/")[2].partition(":")[2]

    def how_to_call(self) -> str:
        if self.async_output:
            return "Call it with boto3's invoke_endpoint_async."
        which = " --target-model ARCHIVE" if self.multi_model else ""
        return f"Try: rollserve invoke {self.name} Hello{which}"

    def ami(self) -> str | None:
        """Returns the AMI whose driver suits the image, or None for a CPU instance.

        It goes by the image's tag, which ends in `cpu` or in a CUDA version such as `cu130`.
        """
        if not re.match(r"ml\.[gp]\d", self.instance_type):
            return None
        tag = self._tag
        if tag.endswith("cpu"):
            raise ToolError(
                f"{tag} would leave the GPU of {self.instance_type} idle. Use the CUDA image, or "
                "a CPU instance such as ml.c6i.2xlarge."
            )
        found = re.search(r"cu(\d\d)(\d)", tag)
        cuda = (int(found[1]), int(found[2])) if found else max(_AMIS)  # new drivers run old CUDA
        if cuda > max(_AMIS):
            raise ToolError(f"No SageMaker host that we know runs {tag}. Build it on CUDA 13.")
        return next(ami for newest, ami in _AMIS.items() if cuda <= newest)

    def container(self, uri: str | None) -> dict[str, Any]:
        """Returns the container's definition. `uri` is the model on S3, or None for a Hub id."""
        ours = {"MODEL_LOADING_TIMEOUT": str(self.startup_timeout)}
        if self.async_output:
            ours["SAGEMAKER_MAX_PAYLOAD_IN_MB"] = str(_ASYNC_PAYLOAD_MB)
            ours["PREDICT_TIMEOUT"] = "3600"  # or the watchdog would take a long call for a stall
        source: dict[str, Any] = {}
        if uri is None:
            ours["HF_MODEL_ID"] = self.model
        elif is_archive(uri):
            source = {"ModelDataUrl": uri}
        elif self.multi_model:
            source = {"ModelDataUrl": uri.removesuffix("/") + "/", "Mode": "MultiModel"}
        else:
            prefix = {"S3Uri": uri.removesuffix("/") + "/", "S3DataType": "S3Prefix"}
            source = {"ModelDataSource": {"S3DataSource": prefix | {"CompressionType": "None"}}}
        return {"Image": self.image, "Environment": ours | self.environment, **source}

    def endpoint_config(self) -> dict[str, Any]:
        variant: dict[str, Any] = {
            "VariantName": "AllTraffic",
            "ModelName": self.name,
            "InstanceType": self.instance_type,
            "InitialInstanceCount": self.instances,
            "ContainerStartupHealthCheckTimeoutInSeconds": self.startup_timeout,
            "ModelDataDownloadTimeoutInSeconds": self.startup_timeout,
        }
        if ami := self.ami():
            variant["InferenceAmiVersion"] = ami
        config: dict[str, Any] = {"ProductionVariants": [variant]}
        if self.async_output:
            output = self.async_output.removesuffix("/")
            config["AsyncInferenceConfig"] = {
                "ClientConfig": {"MaxConcurrentInvocationsPerInstance": _ASYNC_CALLS},
                "OutputConfig": {"S3OutputPath": output, "S3FailurePath": f"{output}/failures"},
            }
        elif not self.multi_model:  # those are routed to whichever instance has the model
            variant["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
        return config
