"""LMI's default handler, which here is rollserve's own."""

from rollserve.model import Service as HuggingFaceService
from rollserve.model import handle

__all__ = ["HuggingFaceService", "handle"]
