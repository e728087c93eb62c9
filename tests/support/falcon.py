"""AWS's Falcon example for DJL 0.23, with a tiny Falcon in the Hub's cache under the real name."""

import torch

from tests.support import tiny

PROPERTIES = """\
engine = MPI
option.model_id = tiiuae/falcon-7b-instruct
option.trust_remote_code = true
option.tensor_parallel_degree = 1
option.max_rolling_batch_size = 32
option.rolling_batch = lmi-dist
option.dtype = fp16
option.max_rolling_batch_prefill_tokens = 1024
option.paged_attention = True
"""

# Its five kinds of request, with its parameters and our own words.
REQUESTS = [
    ("The falcon rose over the moor and", {"max_new_tokens": 126, "no_repeat_ngram_size": 3}),
    ("English to French:\nthe boat => le bateau\nsummer => été\nforest =>", {"max_new_tokens": 3}),
    ('Review: "The soup was cold."\nSentiment:', {"max_new_tokens": 2}),
    ("When did the ferry leave the harbour?", {"max_new_tokens": 50}),
    (f"{tiny.TEXT}\nSummarise the passage above:", {"max_new_tokens": 200}),
]


def cache_falcon(cache):
    """Returns its folder."""
    repository, commit = cache / "models--tiiuae--falcon-7b-instruct", "f" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    folder = repository / "snapshots" / commit
    return tiny.save("falcon-7b", folder, torch.float16, max_position_embeddings=2048)
