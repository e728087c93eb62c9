"""The result of an estimate, as `rollserve check --instance-type --json` prints it."""

from msgspec import Struct

from rollserve.fit.instances import Instance
from rollserve.resources import format_bytes


class Fit(Struct, kw_only=True):
    """A model on an instance. Sizes are in bytes, for one GPU or for one replica on a CPU.

    A field is None where it does not apply, or cannot be worked out.
    """

    fits: bool = True
    certainly_fails: bool = False  # even if every assumption is made in the model's favour
    instance: Instance
    backend: str
    tensor_parallel_degree: int = 1
    pipeline_parallel_degree: int = 1
    replicas: int = 1
    usable_memory: int = 0  # for the weights and the KV cache
    weights: int = 0
    kv_cache: int | None = None  # the memory that is left for it
    kv_cache_per_token: int | None = None  # in all layers, while no sliding window is full
    windowed_per_token: int = 0  # the part of that in layers with a sliding window
    state_per_sequence: int = 0  # of recurrent layers
    wanted_context: int | None = None  # option.max_model_len, or else the model's own
    max_model_len: int | None = None  # as much of that as the cache holds
    max_batch_size: int | None = None
    sequences: dict[int, int] = {}  # by their length, how many one replica runs at once
    disk: int = 0  # the files of the weights
    problems: dict[str, str] = {}  # why it does not fit, by topic
    warnings: list[str] = []
    remedies: list[str] = []
    note: str = ""

    @property
    def summary(self) -> str:
        name = self.instance.name
        if not self.fits:
            verb = "does not" if self.certainly_fails else "probably does not"
            return f"The model {verb} fit {name}."
        if not self.max_model_len:
            each = " on each GPU" if self.instance.gpus > 1 else ""
            return f"By estimate, the weights fit {name}: {format_bytes(self.weights)}{each}."
        return f"By estimate, the model fits {name} with {self.max_model_len:,} tokens of context."
