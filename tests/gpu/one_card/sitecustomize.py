"""Puts every rank on the first GPU, and has them sum over gloo. Python runs it, from PYTHONPATH."""

import sys

if any("rollserve.worker" in each or "rollserve.distributed" in each for each in sys.orig_argv):
    import torch

    from rollserve.distributed import messages
    from rollserve.loading.hardware import Hardware

    detect, init = Hardware.detect, messages.init_process_group
    Hardware.detect = lambda settings, local_rank=0: detect(settings)
    messages.init_process_group = lambda *given: init(*given[:-1], torch.device("cpu"))
    torch.cuda.device_count = lambda: 2
