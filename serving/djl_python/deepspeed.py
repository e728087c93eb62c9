"""LMI had a handler for each of its backends. Ours picks the backend itself."""

from djl_python.huggingface import HuggingFaceService as DeepSpeedService
from djl_python.huggingface import handle

__all__ = ["DeepSpeedService", "handle"]
