from rollserve.messages import Output

__all__ = ["Output"]
