"""The processors, memory and disk of SageMaker's instance types."""

import difflib
import re
from functools import cache

import botocore.session
from msgspec import Struct
from msgspec.structs import replace

from rollserve.errors import ToolError

# AWS says to ask for a larger volume for a model of more than this.
_DEFAULT_VOLUME_GB = 30
MAX_VOLUME_GB = 512

_CARDS = {  # each family's GPU and its MiB, as EC2 states them
    "g4dn": ("T4", 16384),
    "g5": ("A10G", 22888),
    "g6": ("L4", 22888),
    "g6e": ("L40S", 45776),
    "g7": ("RTX PRO 4500", 32768),
    "g7e": ("RTX PRO 6000", 98304),
    "p4d": ("A100", 40960),
    "p4de": ("A100", 81920),
    "p5": ("H100", 81920),
    "p5e": ("H200", 144384),
    "p5en": ("H200", 144384),
    "p6-b200": ("B200", 183359),
    "p6-b300": ("B300", 275040),
}
# By the N of Nxlarge: the GPUs, the host's GiB, and the GB of its local disk.
_GPU_SIZES = {
    "g4dn": {1: (1, 16, 125), 2: (1, 32, 225), 4: (1, 64, 225), 8: (1, 128, 900),
             12: (4, 192, 900), 16: (1, 256, 900)},
    "g5": {1: (1, 16, 250), 2: (1, 32, 450), 4: (1, 64, 600), 8: (1, 128, 900),
           12: (4, 192, 3800), 16: (1, 256, 1900), 24: (4, 384, 3800), 48: (8, 768, 7600)},
    "g6": {1: (1, 16, 250), 2: (1, 32, 450), 4: (1, 64, 600), 8: (1, 128, 900),
           12: (4, 192, 3760), 16: (1, 256, 1880), 24: (4, 384, 3760), 48: (8, 768, 7520)},
    "g6e": {1: (1, 32, 250), 2: (1, 64, 450), 4: (1, 128, 600), 8: (1, 256, 900),
            12: (4, 384, 3800), 16: (1, 512, 1900), 24: (4, 768, 3800), 48: (8, 1536, 7600)},
    "g7": {2: (1, 32, 440), 4: (1, 64, 875), 8: (1, 128, 930),
           12: (2, 192, 1900), 24: (4, 384, 3800), 48: (8, 768, 7600)},
    "g7e": {2: (1, 64, 1900), 4: (1, 128, 1900), 8: (1, 256, 1900),
            12: (2, 512, 3800), 24: (4, 1024, 7600), 48: (8, 2048, 15200)},
    "p4d": {24: (8, 1152, 8000)},
    "p4de": {24: (8, 1152, 8000)},
    "p5": {4: (1, 256, 3800), 48: (8, 2048, 30400)},
    "p5e": {48: (8, 2048, 30400)},
    "p5en": {48: (8, 2048, 30400)},
    "p6-b200": {48: (8, 2048, 30400)},
    "p6-b300": {48: (8, 4096, 30400)},
}  # fmt: skip
_CPU_NAME = re.compile(r"ml\.(([cmrt])(\d+)([a-z]*))\.(medium|large|(\d*)xlarge)")
_GIB_PER_VCPU = {"c": 2, "c4": 1.875, "m": 4, "r": 8, "t": 4}
_DISK_GB_PER_VCPU = {"c5d": 25, "m5d": 37.5, "r5d": 37.5}
_LATER_DISK_GB_PER_VCPU = 59
_FIRST_GENERATION_WITH_BF16 = 7  # Sapphire Rapids, Genoa and Graviton 3
_OTHER_CHIPS = {"ml.inf": "Inferentia", "ml.trn": "Trainium", "ml.dl1": "Gaudi"}


class UnknownInstanceError(ToolError):
    """There are no figures for an instance type."""


class Instance(Struct, frozen=True, kw_only=True):
    """An instance type, or an inference component's share of one. Sizes are in bytes."""

    name: str
    vcpus: int
    memory: int
    gpus: int = 0
    gpu_name: str | None = None
    gpu_memory: int = 0  # of each
    has_bf16: bool = False  # whether the CPU multiplies in bf16, and so caches in it
    local_disk_gb: int | None = None
    volume_gb: int | None = None  # if one was asked for
    is_share: bool = False

    @property
    def family(self) -> str:
        return self.name.split(".")[1]

    @property
    def is_arm(self) -> bool:
        return re.match(r"[cmr]\d+g", self.family) is not None

    @property
    def disk(self) -> int:
        return (self.local_disk_gb or self.volume_gb or _DEFAULT_VOLUME_GB) * 10**9

    @property
    def storage(self) -> str:
        """Describes the disk."""
        if self.local_disk_gb:
            return f"a local NVMe disk of {self.local_disk_gb} GB"
        if self.volume_gb:
            return f"a volume of {self.volume_gb} GB"
        return f"the default volume, taken as {_DEFAULT_VOLUME_GB} GB"

    def with_share(self, gpus: int | None, cpus: float | None, memory: int | None) -> "Instance":
        if gpus is None and memory is None:
            return self
        for asked, there_are, unit in (
            (gpus or 0, self.gpus, "GPUs"),
            (cpus or 0, self.vcpus, "cores"),
            ((memory or 0) >> 20, self.memory >> 20, "MB"),
        ):
            if asked > there_are:
                raise ToolError(
                    f"The inference component asks for {asked:g} {unit}, and {self.name} has "
                    f"{there_are}. Ask for fewer, or choose a larger instance type."
                )
        gpus = self.gpus if gpus is None else gpus
        return replace(self, gpus=gpus, memory=memory or self.memory, is_share=True)

    def with_volume(self, volume_gb: int | None) -> "Instance":
        return replace(self, volume_gb=volume_gb)


def find_instance(name: str) -> Instance:
    """Returns an instance type's figures, or raises ToolError."""
    for prefix, chip in _OTHER_CHIPS.items():
        if name.startswith(prefix):
            raise ToolError(
                f"{name} has {chip} chips, which rollserve cannot use. Choose an instance type "
                "with NVIDIA GPUs, such as ml.g6e.xlarge, or a CPU, such as ml.m7i.4xlarge."
            )
    instances = known_instances()
    if name in instances:
        return instances[name]
    if name in _endpoint_names():
        families = ", ".join(_CARDS)
        raise UnknownInstanceError(f"There are no figures for {name}. The known GPUs: {families}.")
    spelt = f"ml.{name.lower().removeprefix('ml.')}"
    (nearest,) = difflib.get_close_matches(spelt, instances, n=1, cutoff=0)
    raise UnknownInstanceError(
        f"{name} is not an instance type for SageMaker's endpoints. The nearest is {nearest}."
    )


@cache
def known_instances() -> dict[str, Instance]:
    """Returns the instance types for endpoints that there are figures for, by name."""
    found = [*filter(None, map(_cpu_instance, _endpoint_names()))]
    for family, sizes in _GPU_SIZES.items():
        card, mib = _CARDS[family]
        found += (
            Instance(
                name=f"ml.{family}.{size if size > 1 else ''}xlarge",
                vcpus=4 * size,
                memory=gib << 30,
                gpus=gpus,
                gpu_name=card,
                gpu_memory=mib << 20,
                local_disk_gb=disk_gb,
            )
            for size, (gpus, gib, disk_gb) in sizes.items()
        )
    return {instance.name: instance for instance in found}


@cache
def _endpoint_names() -> list[str]:
    service = botocore.session.get_session().get_service_model("sagemaker")
    return list(service.shape_for("ProductionVariantInstanceType").enum)


def _cpu_instance(name: str) -> Instance | None:
    if not (match := _CPU_NAME.fullmatch(name)):
        return None
    family, kind, generation, options, size, multiple = match.groups()
    vcpus = {"medium": 1, "large": 2}.get(size) or 4 * int(multiple or 1)
    gib = vcpus * _GIB_PER_VCPU.get(family, _GIB_PER_VCPU[kind])
    if kind == "t":
        vcpus = max(vcpus, 2)
    elif name == "ml.c4.8xlarge":
        vcpus = 36
    disk_gb = int(vcpus * _DISK_GB_PER_VCPU.get(family, _LATER_DISK_GB_PER_VCPU))
    return Instance(
        name=name,
        vcpus=vcpus,
        memory=int(gib * 2**30),
        has_bf16=int(generation) >= _FIRST_GENERATION_WITH_BF16,
        local_disk_gb=disk_gb if "d" in options else None,
    )
