"""Tensor parallelism. Rank 0 is the worker: it schedules and samples, and the others obey it."""
