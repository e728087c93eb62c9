from rollserve.messages import PairList

__all__ = ["PairList"]
