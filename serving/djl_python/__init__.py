"""The names that handlers written for DJL Serving import."""

from djl_python.session_manager import Session, SessionManager
from rollserve.messages import Input, Output, PairList

__all__ = ["Input", "Output", "PairList", "Session", "SessionManager"]
