"""Decides how a proved backend speculates, and loads its draft model if it has one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rollserve.artifacts.fetch import Sources, fetch_draft_model
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.model import Model as NativeModel
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.weights import Weights
from rollserve.config import MAX_DRAFT
from rollserve.config.settings import Settings
from rollserve.config.speculation import Speculation
from rollserve.engine.speculation.draft_model import DraftModel
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import StartupError, describe
from rollserve.loading import memory
from rollserve.loading.context import LoadContext
from rollserve.loading.deployed import Deployed
from rollserve.loading.model import Model
from rollserve.loading.tokenizer import load_tokenizer
from rollserve.proof.backends.base import Proved
from rollserve.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_DEFAULT_LENGTH = 8
_DRAFT_CACHE_SHARE = 0.25  # of the served model's, beside it


def find_draft_model(model: Model, context: LoadContext) -> Checkpoint | None:
    """Fetches the draft model and checks its tokenizer, unless there is none or a GPU serves."""
    wanted = Speculation.of(model.settings)
    if not wanted.draft_model or context.hardware.device.type != "cpu":
        return None
    folder = fetch_draft_model(wanted.draft_model, wanted.revision, model.model_dir)
    with _explaining_failure(wanted.draft_model):
        settings = Settings(trust_remote_code=model.settings.trust_remote_code)
        checkpoint = Deployed(Sources(folder), settings, {}).base
        _require_same_tokens(load_tokenizer(checkpoint, settings), context.tokenizer)
    return checkpoint


def make_speculator(model: Model, draft: Checkpoint | None, proved: Proved) -> Speculator | None:
    """Returns what drafts for this backend, if anything does, and warns of what has no effect."""
    wanted, report = Speculation.of(model.settings), model.report
    if report.backend != "native":
        if (wanted.length or wanted.draft_model) and report.backend != "vllm":
            key = "speculative_draft_model" if wanted.draft_model else "speculative_length"
            key = "speculative_config" if model.settings.speculative_config else key
            report.warn(f"option.{key} has no effect: it needs the native backend or vLLM.")
        return None
    if wanted.other_method:
        report.warn(
            f"Speculation by the method {wanted.other_method} is not supported, so drafts come "
            "from the prompt. Use ngram, or name a draft model."
        )
    if keys := wanted.ignored_keys:
        report.warn(f"These keys of option.speculative_config have no effect: {', '.join(keys)}.")
    # Elsewhere a draft's rows would change the rounding, and on a GPU steps would not overlap.
    is_exact = proved.cpu_ops is not None and proved.tp_size == 1
    if wanted.draft_model and not is_exact:
        report.warn(
            "option.speculative_draft_model has no effect: it needs one rank's CPU kernels."
        )
    length = wanted.length if wanted.length is not None else _DEFAULT_LENGTH * is_exact
    if length > MAX_DRAFT:
        report.warn(f"Drafts have at most {MAX_DRAFT} tokens, and not the {length} that were set.")
    report.speculative_length = length = min(length, MAX_DRAFT)
    if not length:
        if wanted.draft_model and is_exact:
            report.warn("The draft model has no effect, as option.speculative_length is 0.")
        return None
    if not (wanted.draft_model and draft and is_exact):
        return Speculator(length)

    with _explaining_failure(wanted.draft_model):
        draft_model = _load(draft, model, proved)
    report.draft_model = wanted.draft_model
    logger.info("%s drafts up to %d tokens a step", wanted.draft_model, length)
    return Speculator(length, draft_model)


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StartupError(
            f"Cannot draft with {name}: {describe(error).removesuffix('.')}.\n"
            "Set option.speculative_draft_model to a small model of a native family with the "
            "served model's tokenizer, or remove it."
        ) from error


def _require_same_tokens(draft: Tokenizer, served: Tokenizer) -> None:
    """Raises unless their ordinary tokens agree. A base model lacks a chat model's special ones."""
    ours, theirs = served.pretrained.get_vocab(), draft.pretrained.get_vocab()
    added = served.pretrained.get_added_vocab()
    if any(theirs.get(token) != i for token, i in ours.items() if token not in added):
        raise StartupError("its tokenizer is not the served model's")


def _load(checkpoint: Checkpoint, model: Model, proved: Proved) -> DraftModel:
    """Loads it in int8, on the served model's ops. It needs no proof, as it changes no reply."""
    ops, cpu, used = proved.cpu_ops, torch.device("cpu"), model.report.memory
    assert ops
    assert used
    spec = spec_of(checkpoint.config)
    weights = Weights(checkpoint, spec, bits=8)
    memory.require_memory(weights.num_bytes(ops), cpu)
    max_len = min(proved.max_model_len, spec.max_positions)
    runner = NativeRunner(NativeModel(spec, weights, ops, max_len))

    size = min(int(_DRAFT_CACHE_SHARE * used.kv_cache), memory.free_memory(cpu) // 8)
    groups = memory.equal_groups(size, runner.bytes_per_block)
    runner.allocate(groups)
    used.weights += weights.num_bytes(ops)
    used.kv_cache += memory.cache_bytes(groups, runner.bytes_per_block)
    vocab_size = min(spec.vocab_size, proved.vocab_size)
    max_len = min(max_len, runner.long_rope_after or max_len)
    return DraftModel(runner, ops.sample_rows, vocab_size, max_len)
