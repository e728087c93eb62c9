"""What an instance type needs of the image, and which AMI and options suit it.

The image is judged by its tag, which ends in `cpu` or in a CUDA version such as `cu130`.
"""

import re

from rollserve.errors import ToolError

# SageMaker's default host has a driver too old for today's CUDA, so we name an AMI.
# Each key is the newest CUDA version that its AMI runs.
_AMIS = {
    (12, 2): "al2-ami-sagemaker-inference-gpu-2",
    (12, 4): "al2-ami-sagemaker-inference-gpu-3-1",
    (13, 9): "al2023-ami-sagemaker-inference-gpu-4-1",  # 13.0, which runs later minor versions
}
_DROPPED_BY_CUDA = {"ml.p2.": 12, "ml.p3.": 13}  # Kepler, and Volta


def has_gpu(instance_type: str) -> bool:
    return re.match(r"ml\.[gp]\d", instance_type) is not None


def has_local_disk(instance_type: str) -> bool:
    """Whether the instance has NVMe storage, and so no EBS volume to size or to encrypt."""
    return re.match(r"ml\.([a-z]+\d+[a-z]*d|[gp][5-9]|trn|dl)", instance_type) is not None


def check_image(image: str, instance_type: str) -> None:
    """Raises ToolError if the image cannot run on the instance, or cannot use its GPU."""
    tag = _tag(image)
    is_arm = re.match(r"ml\.([a-z]+\d+g|p\d+e-gb)", instance_type) is not None
    if re.search(r"cpu$|cu\d\d\d", tag) and is_arm != ("arm64" in tag):
        platform = "linux/arm64" if is_arm else "linux/amd64"
        raise ToolError(f"{instance_type} needs an image made with PLATFORM={platform}.")
    if not has_gpu(instance_type):
        return
    if tag.endswith("cpu"):
        raise ToolError(
            f"{tag} would leave the GPU of {instance_type} idle. Use the CUDA image, or a CPU "
            "instance such as ml.c6i.2xlarge."
        )
    if _cuda(image) > max(_AMIS):
        raise ToolError(f"No SageMaker host that we know runs {tag}. Build it on CUDA 13.")
    for family, version in _DROPPED_BY_CUDA.items():
        if instance_type.startswith(family) and _cuda(image) >= (version, 0):
            raise ToolError(
                f"CUDA {version} dropped the GPU of {instance_type}, so the image cannot use it. "
                "Choose ml.g4dn, ml.g5 or newer."
            )


def ami_for(image: str, instance_type: str, at_least: str | None = None) -> str | None:
    """Returns the oldest AMI whose driver runs the image, or None for a CPU instance.

    `at_least` is the AMI in use, which stays if it is new enough, or newer than all that we know.
    """
    if not has_gpu(instance_type):
        return None
    suitable = [ami for newest, ami in _AMIS.items() if _cuda(image) <= newest]
    is_too_old = at_least is None or (at_least.startswith("al2-") and at_least not in suitable)
    return suitable[0] if is_too_old else at_least


def _tag(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].partition(":")[2]


def _cuda(image: str) -> tuple[int, int]:
    found = re.search(r"cu(\d\d)(\d)", _tag(image))
    return (int(found[1]), int(found[2])) if found else max(_AMIS)  # new drivers run old CUDA
