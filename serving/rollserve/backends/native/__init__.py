"""One decoder for every family that we define, on our own ops and a paged KV cache."""
