"""The options of `rollserve deploy`, and the checks on them that need no AWS account."""

import re
from dataclasses import dataclass
from pathlib import Path

from rollserve.artifacts.archive import is_archive
from rollserve.artifacts.gguf_files import is_gguf
from rollserve.artifacts.locate import is_hub_id, is_s3
from rollserve.errors import ToolError
from rollserve.sagemaker.resources import OUR_TAGS

_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_TAG_KEY, _TAG_VALUE = (re.compile(rf"[\w .:/=+@-]{{{size}}}") for size in ("1,128", "0,256"))


@dataclass(frozen=True)
class Options:
    """What the user gave. Whatever is None or empty is inherited, or takes its default."""

    name: str
    model: str | None  # a folder, an archive, an S3 URI or a Hub id
    image: str | None
    role: str | None
    instance_type: str | None
    instances: int | None
    environment: dict[str, str]
    unset: list[str]
    startup_timeout: int | None
    bucket: str | None
    async_output: str | None
    multi_model: bool
    subnets: list[str]
    security_groups: list[str]
    kms_key: str | None
    tags: dict[str, str]
    volume_size: int | None  # GB
    component: str | None
    gpus: int | None
    cpus: float | None
    memory: int | None  # MB
    copies: int | None
    take_over: bool

    def __post_init__(self) -> None:
        for option, name in ("--name", self.name), ("--component", self.component):
            if name is not None and not _NAME.fullmatch(name):
                raise ToolError(f"{option} {name}: use up to 63 letters, digits and inner hyphens.")
        if self.role is not None and not self.role.startswith("arn:"):
            raise ToolError(f"--role {self.role}: give its ARN, arn:aws:iam::ACCOUNT:role/NAME.")
        if self.image is not None and not re.match(r"[^/]+\.[^/]+/", self.image):
            raise ToolError(
                f"--image {self.image} is in no registry. Give what `make push` printed."
            )
        if self.instance_type and not self.instance_type.startswith("ml."):
            raise ToolError(f"--instance-type {self.instance_type}: begin it with 'ml.'.")
        if self.async_output and not is_s3(self.async_output):
            raise ToolError(f"--async-output {self.async_output}: give an s3:// prefix.")
        if both := self.environment.keys() & self.unset:
            raise ToolError(f"{min(both)} is given to both --env and --unset. Choose one.")
        if self.model is not None:
            self._check_model(self.model)
        self._check_vpc()
        self._check_tags()
        self._check_component()

    @property
    def local(self) -> Path | None:
        """The model's path, if it is on this machine."""
        path = Path(self.model).expanduser() if self.model else None
        return path if path and path.exists() else None

    def _check_model(self, model: str) -> None:
        is_file = self.local.is_file() if self.local else is_archive(model)
        is_file = is_file or (is_s3(model) and is_gguf(model))
        if is_file and not model.endswith((".tar.gz", ".tgz")):
            raise ToolError(f"{model} is not a .tar.gz. Give one, or the model's folder.")
        if not (self.local or is_s3(model) or is_hub_id(model)):
            raise ToolError(f"{model} does not exist, and is not a Hub id or an s3:// URI.")

    def _check_vpc(self) -> None:
        for option, prefix, ids, most in (
            ("--subnet", "subnet", self.subnets, 16),
            ("--security-group", "sg", self.security_groups, 5),
        ):
            if len(ids) > most:
                raise ToolError(f"SageMaker takes {option} at most {most} times.")
            for given in ids:
                if not re.fullmatch(rf"{prefix}-[0-9a-zA-Z]+", given):
                    raise ToolError(
                        f"{option} {given}: give an id such as {prefix}-0123abcd, and repeat the "
                        "option for more."
                    )

    def _check_tags(self) -> None:
        for key, value in self.tags.items():
            if key.lower().startswith(("aws:", OUR_TAGS)):
                raise ToolError(f"--tag {key}: aws: and {OUR_TAGS} are reserved. Use another key.")
            if not (_TAG_KEY.fullmatch(key) and _TAG_VALUE.fullmatch(value)):
                raise ToolError(
                    f"--tag {key}: use letters, digits, spaces and _.:/=+-@, up to 128 of them in "
                    "the key and 256 in the value."
                )

    def _check_component(self) -> None:
        if self.component and (self.async_output or self.multi_model):
            raise ToolError(
                "An inference component is neither asynchronous nor multi-model. Leave out "
                "--component, or --async-output and --multi-model."
            )
        for name in "gpus", "cpus", "memory", "copies":
            if getattr(self, name) is not None and not self.component:
                raise ToolError(f"--{name} is for an inference component. Add --component NAME.")
