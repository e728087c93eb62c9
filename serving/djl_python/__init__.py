"""The names that handlers written for DJL Serving import."""

from rollserve.messages import Input, Output, PairList

__all__ = ["Input", "Output", "PairList"]
