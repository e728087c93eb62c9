"""The process that owns the model: it loads a `model.py` and calls its `handle()`."""
