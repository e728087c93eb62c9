"""What a handler receives and returns. The names are those of DJL's `djl_python`."""

from rollserve.messages.input import Input
from rollserve.messages.output import Output
from rollserve.messages.pair_list import PairList

__all__ = ["Input", "Output", "PairList"]
