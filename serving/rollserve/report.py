"""The record of a model's start-up, which `/info` and `rollserve check` show.

The front keeps it, because the worker that writes it may die in the middle of a step.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct

logger = logging.getLogger(__name__)

GENERATION = "text-generation"

ProofStep = Literal["load", "own code", "kernels", "precision", "reference", "batching"]


class Check(Struct):
    """The result of one comparison in the proof. `error` is relative, and 0 means identical."""

    step: ProofStep
    result: Literal["passed", "failed", "not compared", "not run"]
    detail: str
    error: float | None = None
    tolerance: float | None = None
    own_code: bool = False  # whether the reference was the checkpoint's own code


class Attempt(Struct):
    """A candidate for serving the model, and the result of trying it."""

    backend: Literal["native", "transformers", "deepspeed", "vllm"]
    batching: Literal["paged", "merged", "one by one", "uncached"]
    kernels: str  # an instruction set, or "torch"
    result: Literal["running", "passed", "failed", "declined", "crashed"] = "running"
    step: ProofStep = "load"  # the last that began
    reason: str = ""
    error: float | None = None  # the largest of its checks'
    proof_seconds: float = 0.0
    checks: list[Check] = []

    @property
    def name(self) -> str:
        if self.backend in ("deepspeed", "vllm"):
            return self.backend
        batching = "" if self.backend == "native" else f", {self.batching}"
        return f"{self.backend}{batching} ({self.kernels})"

    @property
    def crashed_in_own_code(self) -> bool:
        """Whether the checkpoint's own code killed the worker, for which no backend is to blame."""
        return self.result == "crashed" and self.step == "own code"

    @property
    def crashed_in_mixed_precision(self) -> bool:
        """Whether it killed the worker in a step that full precision might survive."""
        was_tried = any(check.step == "precision" for check in self.checks)
        is_mixed = self.step == "precision" or (self.step == "batching" and was_tried)
        return self.result == "crashed" and is_mixed


class Memory(Struct):
    """The device's free memory before loading, and what the model takes of it, in bytes."""

    available: int
    weights: int
    kv_cache: int = 0


class Report(Struct):
    """What start-up has learned about a model. A field is None until it is known."""

    model_id: str  # as the settings name it
    folder: str | None = None
    adapter: str | None = None  # the folder of a fine-tune of that model, if that is what serves
    fingerprint: str | None = None  # of their files
    prepared: dict[str, str] = {}  # temporary folders made from them, which later workers reuse
    task: str | None = None
    family: str | None = None
    parameters: int | None = None
    backend: str | None = None
    kernels: str | None = None
    precision: Literal["full", "mixed"] | None = None  # of the CPU kernels
    quantize: str | None = None
    device: str | None = None
    tensor_parallel_degree: int | None = None
    pipeline_parallel_degree: int = 1
    max_model_len: int | None = None
    max_batch_size: int | None = None
    speculative_length: int | None = None
    draft_model: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None  # "renders", "none", or why it fails
    max_images: int = 0  # in one request
    chat_repairs: list[str] = []  # that conversations need, for it to render them whole
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_defaults: dict[str, Any] = {}  # what applies of the generation config
    memory: Memory | None = None
    warnings: list[str] = []
    rungs: list[Attempt] = []  # every candidate that was tried, in order

    def counted_attempts(self) -> list[Attempt]:
        """Returns the attempts that count. One that an optional part crashed is made without it."""
        return [
            attempt
            for attempt in self.rungs
            if not (attempt.crashed_in_own_code or attempt.crashed_in_mixed_precision)
        ]

    def warn(self, message: str) -> None:
        """Records and logs a warning, once."""
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning("%s", message)


class Reporter:
    """Sends a worker's reports to the front, and knows those of the workers before it.

    Until it is connected, as outside a server, it knows none and sends nothing.
    """

    def __init__(self) -> None:
        self._earlier: dict[str, Report] = {}
        self._send: Callable[[Report], None] | None = None

    def connect(self, earlier: Iterable[Report], send: Callable[[Report], None]) -> None:
        self._earlier = {report.model_id: report for report in earlier}
        self._send = send

    def open(self, model_id: str) -> Report:
        """Returns a new report, with an earlier worker's files and the attempts that failed it."""
        earlier = self._earlier.get(model_id)
        if earlier is None:
            return Report(model_id)
        return Report(
            model_id,
            folder=earlier.folder,
            adapter=earlier.adapter,
            fingerprint=earlier.fingerprint,
            prepared=earlier.prepared,
            rungs=[each for each in earlier.rungs if each.result not in ("passed", "running")],
        )

    def publish(self, report: Report) -> None:
        if self._send:
            self._send(report)

    @contextmanager
    def publishing(self, report: Report) -> Iterator[None]:
        """Publishes the report when the block ends, even by an error."""
        try:
            yield
        finally:
            self.publish(report)


reporter = Reporter()
