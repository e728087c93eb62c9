"""Loads and proves a model that does not generate, such as an embedder or a classifier."""

import torch

from rollserve.backends.transformers.tasks import TransformersTask, load_for_task
from rollserve.engine.runner import Logits
from rollserve.errors import StartupError, describe, is_fatal
from rollserve.loading import memory
from rollserve.loading.hardware import Hardware
from rollserve.loading.model import Model
from rollserve.loading.task import default_pooling
from rollserve.loading.tokenizer import describe_tokenizer, load_tokenizer
from rollserve.proof.error import relative_error, tolerance
from rollserve.proof.probes import TEXT
from rollserve.proof.record import Proof

_MAX_BATCH_ROWS = 32


class TaskBackend:
    """The model is loaded at once, since its candidates differ only in whether they batch.

    It is its own reference: what can go wrong is the padding of a batch.
    """

    def __init__(self, model: Model) -> None:
        self._task = _load(model)

    def prove(self, proof: Proof) -> TransformersTask:
        if proof.attempt.batching == "merged":
            max_rows, detail = _MAX_BATCH_ROWS, "3 texts together against each alone"
        else:
            max_rows, detail = 1, "3 texts twice over"
        with proof.step("batching"):
            alone = self._run_probes(max_rows=1)
            together = self._run_probes(max_rows)
            limit = tolerance(self._task.model.dtype)
            proof.require(relative_error(together, alone), limit, detail)
        return self._task

    def close(self) -> None:
        pass

    def _run_probes(self, max_rows: int) -> Logits:
        """Sets the task's batch size, and returns its outputs for three texts as one row."""
        task = self._task
        task.max_rows = max_rows
        items = [task.tokenize(TEXT[:length], truncate=True) for length in (200, 9, 70)]
        outputs = [output.flatten() for output in task.forward(items)]
        # The zero gives even one score for each text a spread to measure the error against.
        return torch.cat([torch.zeros(1), *outputs]).unsqueeze(0).numpy()


def _load(model: Model) -> TransformersTask:
    checkpoint, settings, report = model.checkpoint, model.settings, model.report
    tokenizer = load_tokenizer(checkpoint, settings)
    report.tokenizer = describe_tokenizer(tokenizer)
    ops = Hardware.detect(settings).torch_ops
    report.device = str(ops.device)
    memory.reserve_weights(report, checkpoint.num_parameters * ops.dtype.itemsize, ops.device)
    try:
        loaded = load_for_task(
            checkpoint, model.task, ops.dtype, ops.device, settings.trust_remote_code
        )
        task = TransformersTask(
            model.name,
            model.task,
            loaded,
            tokenizer.pretrained,
            checkpoint.folder,
            default_pooling(checkpoint, settings),
        )
    except Exception as error:
        if is_fatal(error):
            raise
        raise StartupError(
            f"transformers cannot load {checkpoint.folder} for {model.task}: "
            f"{describe(error)[:600]}\nCheck option.task, or serve it by a model.py."
        ) from None
    if settings.max_model_len:
        task.max_length = min(task.max_length, settings.max_model_len)
    return task
