"""The warnings of each way in which what will serve is less than was asked for."""

from collections.abc import Iterator
from importlib.util import find_spec

from rollserve.config.foreign_keys import NOT_HONOURED
from rollserve.config.settings import KNOWN, Settings, full_name
from rollserve.config.sources import suggestion_for
from rollserve.config.speculation import Speculation
from rollserve.config.vllm import NOT_PASSED_ON, starts_from_vllm
from rollserve.loading.context import LoadContext
from rollserve.proof.backends.base import Proved
from rollserve.report import Attempt

_GIVEN_TO_EVERY_HANDLER = ("model_dir", "device_id")


def shortcomings(context: LoadContext, proved: Proved, attempt: Attempt) -> Iterator[str]:
    settings, tokenizer = context.settings, context.tokenizer
    for check in attempt.checks:
        if check.error is None:
            yield f"{check.result.capitalize()}: {check.detail}."
        elif check.result == "failed":
            figures = f"{check.error:g}, over the limit of {check.tolerance:g}"
            yield f"The kernels stepped down, as a check of {check.detail} gave {figures}."
    if settings.rolling_batch == "vllm" and not find_spec("vllm"):
        yield "option.rolling_batch=vllm is served as auto, since vLLM is not installed."
    if settings.engine.lower() == "deepspeed" and not find_spec("deepspeed"):
        yield "engine=DeepSpeed is served as MPI, since DeepSpeed is not installed."
    if (settings.tensor_parallel_degree or 1) > proved.tp_size:
        yield "option.tensor_parallel_degree has no effect on the transformers backend."
    if settings.pipeline_parallel_degree > 1 and attempt.backend != "vllm":
        yield "option.pipeline_parallel_degree has no effect: it needs vLLM."
    wanted = Speculation.of(settings)
    wants_drafts = wanted.length or (wanted.draft_model and wanted.length != 0)
    if attempt.backend == "vllm" and wants_drafts and not context.report.speculative_length:
        yield "vLLM does not speculate on a CPU, where it would sample wrongly."
    if starts_from_vllm(settings):  # or else the front has warned of them
        yield from _keys_not_taken(settings, proved, attempt)
    if reason := _why_not_quantized(context, proved, attempt):
        yield f"{settings.quantized_by} has no effect{reason}."
    if attempt.batching == "uncached":
        yield "The model is served with no cache, so each token costs as much as all before it."
    if len(tokenizer.pretrained) > proved.vocab_size:
        yield (
            f"The tokenizer has {len(tokenizer.pretrained)} tokens and the model only "
            f"{proved.vocab_size}, so a prompt with one of the last is refused."
        )


def _why_not_quantized(context: LoadContext, proved: Proved, attempt: Attempt) -> str | None:
    """Returns the end of a warning, if the settings ask for low bits that they do not get."""
    settings, checkpoint = context.settings, context.checkpoint
    if proved.bits or not (settings.bits or settings.quantize != "none"):
        return None
    method = (checkpoint.quantized_by or "").replace("_", "-")
    if method and settings.quantize.replace("_", "-").startswith(method):
        return None  # it names the checkpoint's format, as other servers need
    if attempt.backend == "vllm" and settings.quantize == context.report.quantize:
        return None
    if checkpoint.quantized_kinds:
        return f": weights that are stored in {checkpoint.quantized_by} are not rounded again"
    return ": it needs the native backend's own kernels" if settings.bits else ". Use int8 or int4"


def _keys_not_taken(settings: Settings, proved: Proved, attempt: Attempt) -> Iterator[str]:
    """Yields a warning for each key that is not ours, unless vLLM serves and has taken it."""
    for key in sorted(settings.others.keys() & NOT_HONOURED.keys() - proved.passed_on):
        if settings.others[key].lower() not in NOT_HONOURED[key]:
            yield f"{full_name(key)} is not supported, and has no effect on rollserve."
    others = settings.others.keys() - KNOWN - proved.passed_on - set(_GIVEN_TO_EVERY_HANDLER)
    for key in sorted(others):
        if key in NOT_PASSED_ON:
            yield f"option.{key} is not passed on to vLLM: {NOT_PASSED_ON[key]}."
        elif key in proved.option_names:
            yield f"option.{key}={settings.others[key]} is not needed, so vLLM is not given it."
        else:
            nor = "nor vLLM's" if attempt.backend == "vllm" else "and vLLM does not serve"
            seen = "so only your own handler will see it"
            nearest = suggestion_for(key, proved.option_names)
            yield f"option.{key} is not a rollserve setting, {nor}, {seen}.{nearest}"
