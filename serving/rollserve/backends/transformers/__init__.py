"""The scheduler-based backend: a model's own `forward`, with nothing assumed about it."""
