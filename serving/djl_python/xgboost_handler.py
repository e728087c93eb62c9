"""LMI's XGBoost handler. It is the same as that for scikit-learn."""

from djl_python.sklearn_handler import handle

__all__ = ["handle"]
