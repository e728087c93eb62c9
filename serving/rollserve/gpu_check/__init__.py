"""`rollserve gpu-check`: tests and times the native backend on this GPU, on random weights."""
