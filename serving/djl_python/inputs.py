from rollserve.messages import Input

__all__ = ["Input"]
