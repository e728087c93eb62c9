"""Makes the whole estimate: memory and disk, how sure it is, and what would make a model fit."""

import math
from collections.abc import Iterator, Mapping

from rollserve.config.settings import ALIASES, MAX_GPU_UTILIZATION, Settings, full_name
from rollserve.errors import StartupError
from rollserve.fit.budget import Budget
from rollserve.fit.instances import MAX_VOLUME_GB, Instance, known_instances
from rollserve.fit.locate import Located, Locator, as_given
from rollserve.fit.model import Model
from rollserve.fit.result import Fit
from rollserve.resources import format_bytes

_NOTE = "This is an estimate, from the config and the weights' headers."
_GPU_NOTE = "Its GPU figures have never been checked against a GPU."
_NUM_SUGGESTED = 3
_USEFUL_CONTEXT = 4096  # a remedy that leaves less is not offered
_NOT_SUGGESTED = ("t2", "t3", "c4", "m4")  # burstable, or without AVX-512


def assess(
    target: str | None,
    instance: Instance,
    environ: Mapping[str, str],
    flags: Mapping[str, str],
    region: str | None,
) -> Fit:
    located = Locator(environ, region).locate(target, flags)
    settings = located.settings
    try:
        model = Model(located.weights, settings)
    except StartupError as error:
        raise StartupError(as_given(str(error), located.weights)) from None
    fit = Budget(model, settings, instance).estimate()
    fit.note = f"{_NOTE} {_GPU_NOTE}" if instance.gpus else _NOTE
    doubts = list(_doubts(located, model, fit))
    fit.warnings += [*doubts, *_warnings(located, model, fit)]
    if not fit.fits:
        is_unsure = bool(doubts) and (located.has_handler or "ranks" not in fit.problems)
        best = Budget(model, settings, instance, best_case=True).estimate()
        fit.certainly_fails = not (is_unsure or best.fits)
        fit.remedies = list(_remedies(model, settings, fit))
    _check_disk(fit, located)
    return fit


def _doubts(located: Located, model: Model, fit: Fit) -> Iterator[str]:
    """Yields each reason why the model may take less memory than was estimated."""
    settings = located.settings
    if located.has_handler:
        yield "The estimate is for the built-in handler. Yours may load the model in another way."
    if not model.has_sure_size:
        yield "The weights are pickles, so they are counted by their size and the config's dtype."
    if fit.backend == "vllm":
        for key in sorted(key for key in settings.others if "offload" in key or "override" in key):
            yield f"option.{key} is not taken into account."
        if not (model.is_quantized or settings.bits or settings.quantize in ("none", "fp8")):
            yield f"What option.quantize={settings.quantize} saves is not known exactly."
    if fit.backend == "transformers" and settings.is_mpi and fit.instance.gpus > 1:
        yield "The estimate is for one GPU. DeepSpeed may split the model over more."


def _warnings(located: Located, model: Model, fit: Fit) -> Iterator[str]:
    settings = located.settings
    if fit.fits and fit.max_model_len and fit.max_model_len < (fit.wanted_context or 0):
        yield (
            f"The context is cut to {fit.max_model_len:,} tokens, from the model's "
            f"{fit.wanted_context:,}, because the KV cache holds no more."
        )
    if model.generates and not model.spec and "ranks" not in fit.problems:
        if model.is_gguf:
            yield "The KV cache is not estimated. For that, check a local copy of the GGUF file."
        elif not fit.wanted_context:
            yield "The context is not estimated: the config lacks the usual keys for it."
        else:
            yield "The family is not a native one, so its KV cache is read from the usual keys."
    if settings.bits and fit.backend != "native" and not model.is_quantized:
        yield f"{settings.quantized_by} saves nothing, as the native backend would not serve."
    if model.is_quantized and fit.backend == "transformers":
        yield "The weights are counted as stored. The transformers backend may expand them."
    if settings.speculative_draft_model or settings.speculative_config:
        yield "The memory for speculative decoding is not counted."
    if settings.lora or located.has_adapter:
        yield "The memory for adapters is not counted."


def _check_disk(fit: Fit, located: Located) -> None:
    instance = fit.instance
    if fit.disk <= instance.disk:
        if (everything := located.weights.folder.unpacked_size() or 0) > instance.disk:
            fit.warnings.append(
                f"With the files that do not serve it is {format_bytes(everything)}, which the "
                "disk may not hold. Remove those, or ask for a larger volume."
            )
        return
    fit.fits = False
    fit.certainly_fails |= bool(instance.local_disk_gb or instance.volume_gb)
    fit.problems["disk"] = f"{fit.disk / 1e9:.1f} GB of weights is too much for {instance.storage}."
    needed = math.ceil(1.1 * fit.disk / 1e9)
    if instance.local_disk_gb or needed > MAX_VOLUME_GB:
        fit.remedies.append(f"Choose an instance type with a local disk of {needed} GB or more.")
    else:
        fit.remedies.append(f"Ask for a larger volume: --volume-size {needed}.")


def _remedies(model: Model, settings: Settings, fit: Fit) -> Iterator[str]:
    """Yields the changes with which the model fits: of one setting, or of the instance."""
    instance = fit.instance
    if fit.max_model_len:
        yield f"Set option.max_model_len={fit.max_model_len}, or less."
    for key, values in _changes(settings, instance).items():
        for value in values:
            changed = settings.model_copy(update={key: value})
            if _is_useful(Budget(model, changed, instance).estimate()):
                name = full_name(ALIASES.get(key, key))
                yield f"Set {name}={value}." if value else f"Leave out {name}."
                break
    if instance.is_share:
        whole = known_instances()[instance.name]
        if _is_useful(Budget(model, settings, whole).estimate()):
            yield "Give the inference component more of the instance's GPUs or memory."
            return
    if names := _smallest_instances(model, settings, instance):
        yield f"The smallest instance types that it fits: {', '.join(names)}."
    else:
        kind = "GPU" if instance.gpus else "CPU"
        yield f"With these settings, it fits no {kind} instance type."


def _changes(settings: Settings, instance: Instance) -> dict[str, list[object]]:
    """Returns the values worth trying for each setting, the mildest first."""
    changes: dict[str, list[object]] = {}
    if settings.tensor_parallel_degree:
        changes["tensor_parallel_degree"] = [n for n in (1, 2, 4, 8) if n <= (instance.gpus or 1)]
    if settings.kv_cache_memory_bytes:
        changes["kv_cache_memory_bytes"] = [None]
    if settings.dtype == "fp32":
        changes["dtype"] = ["auto"]
    if instance.gpus:
        changes["gpu_memory_utilization"] = [MAX_GPU_UTILIZATION]
    elif settings.cpu_replicas > 1:
        changes["max_workers"] = [1]
    changes["quantize"] = ["int8", "int4"]
    return changes


def _smallest_instances(model: Model, settings: Settings, like: Instance) -> list[str]:
    """Returns the smallest types of a few families that can run the same image."""
    candidates = [
        other
        for other in known_instances().values()
        if (bool(other.gpus), other.is_arm) == (bool(like.gpus), like.is_arm)
        and other.family not in _NOT_SUGGESTED
    ]
    candidates.sort(key=lambda i: (i.gpus * i.gpu_memory, i.memory, not i.has_bf16, i.vcpus))
    found: dict[str, str] = {}
    for other in candidates:
        is_open = len(found) < _NUM_SUGGESTED and other.family not in found
        has_disk = model.file_bytes <= (other.local_disk_gb or MAX_VOLUME_GB) * 10**9
        if is_open and has_disk and _is_useful(Budget(model, settings, other).estimate()):
            found[other.family] = other.name
    return list(found.values())


def _is_useful(fit: Fit) -> bool:
    return fit.fits and (fit.max_model_len or 0) >= min(fit.wanted_context or 0, _USEFUL_CONTEXT)
