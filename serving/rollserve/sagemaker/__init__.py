"""Amazon SageMaker's side of the contract, and the tools that deploy to it and call it."""

from rollserve.sagemaker.stream import records

__all__ = ["records"]
