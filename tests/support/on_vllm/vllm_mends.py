"""As `worker_extension_cls`, this mends the kernel that keeps the CPU build from speculating."""

import torch
from vllm.v1.sample import rejection_sampler


def expand(values, ends, num_tokens, replace_from=0, replace_to=0):
    counts = ends.diff(prepend=ends.new_zeros(1))
    return torch.where(values == replace_from, replace_to, values).repeat_interleave(counts)


rejection_sampler.expand_batch_to_tokens = expand


class Mends:
    pass
