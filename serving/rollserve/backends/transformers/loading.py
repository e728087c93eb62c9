"""Loads a checkpoint into transformers' class for it, or into the checkpoint's own class."""

import json
import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rollserve.backends.detach import detach_from_files
from rollserve.backends.reference_config import ReferenceConfig
from rollserve.backends.transformers import compat
from rollserve.errors import UnsupportedModelError, some
from rollserve.weights.checkpoint import Checkpoint

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
_OTHER_TASKS = re.compile(r"For(\w+Classification|QuestionAnswering|MaskedLM|MultipleChoice)$")


@dataclass(frozen=True)
class Loaded:
    """A loaded model, in evaluation mode."""

    model: Any
    unused: Collection[str]  # tensors of the checkpoint's that the class has no place for


def own_class_name(config: Mapping[str, Any]) -> str | None:
    """Returns the generating class that a config's `auto_map` names, if it has one."""
    classes = config.get("auto_map") or {}
    return next((classes[name] for name in _AUTO_CLASSES if name in classes), None)


def load_library_class(
    checkpoint: Checkpoint,
    reference_config: ReferenceConfig,
    dtype: torch.dtype,
    device: torch.device,
    with_images: bool = False,
) -> Loaded:
    """Loads transformers' class. Raises UnsupportedModelError unless the tensors match it."""
    compat.forbid_hub_kernels()
    config = library_config(reference_config)
    for_seq2seq = config.is_encoder_decoder and "CausalLM" not in str(config.architectures)
    classes = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if for_seq2seq
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if (with_images or type(config) not in classes) and not config.is_encoder_decoder:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING  # which take text alone too
    if type(config) not in classes:
        raise UnsupportedModelError(f"a {config.model_type} model does not generate text")
    if heads := [name for name in config.architectures or () if _OTHER_TASKS.search(name)]:
        raise UnsupportedModelError(f"a {heads[0]} does not generate text. Check option.task")
    model_class = classes[type(config)]
    text_config = config.get_text_config()
    if model_class.config_class is type(text_config):
        config = text_config  # the text part of a model that also sees or hears
    # SDPA has no soft cap, and transformers then leaves it out.
    capped = getattr(text_config, "attn_logit_softcapping", None)
    in_memory = (
        {name: checkpoint.read(name).contiguous() for name in checkpoint.entries}
        if checkpoint.is_view
        else None
    )
    transformers.utils.logging.disable_progress_bar()
    model, found = model_class.from_pretrained(
        None if in_memory else checkpoint.folder,
        state_dict=in_memory,
        config=config,
        dtype=dtype,
        device_map={"": device},
        attn_implementation=reference_config.attention or ("eager" if capped else None),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to refuse them in our own words
    )
    if misfits := [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]:
        raise UnsupportedModelError(f"its config implies other shapes for {some(misfits)}")
    _check_tensors(model, found["missing_keys"], found["unexpected_keys"])
    compat.keep_stored_head(model, checkpoint)
    if not checkpoint.is_view:  # which is the proof's, and is soon dropped
        detach_from_files(model)
    return Loaded(model.eval(), found["unexpected_keys"])


def library_config(reference_config: ReferenceConfig) -> Any:
    """Returns transformers' config object. Raises UnsupportedModelError if it would be wrong."""
    model_type = reference_config.config.get("model_type")
    if reference_config.ignored:
        raise UnsupportedModelError(
            f"the library's class ignores {', '.join(reference_config.ignored)}"
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"transformers {compat.VERSION} has no model_type {model_type!r}"
        )
    values = compat.for_this_version(reference_config.config)
    values.pop("auto_map", None)
    with tempfile.TemporaryDirectory() as folder:  # only a file goes through all of AutoConfig
        Path(folder, "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(folder)


def load_own_class(
    checkpoint: Checkpoint, values: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> Loaded:
    """Loads the class that a checkpoint ships, and so runs its code.

    It does not use `from_pretrained`, which in version 5 expects bookkeeping that older classes
    lack, and leaves the buffers that they compute in `__init__` as uninitialised memory.
    """
    compat.restore_old_api()
    if config_name := values["auto_map"].get("AutoConfig"):
        config = compat.old_config(_import(config_name, checkpoint.folder), values)
    else:
        config = library_config(ReferenceConfig(values))
    config._attn_implementation = "eager"
    model_class = _import(own_class_name(values) or "", checkpoint.folder)
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # casting afterwards would round the rotary frequencies too
    try:
        with init_empty_weights(include_buffers=False):
            model = compat.build_uninitialised(model_class, config)
    finally:
        torch.set_default_dtype(usual)

    places, unused = model.state_dict().keys(), []
    for name in checkpoint.entries:
        place = name if name in places else f"{model.base_model_prefix}.{name}"
        if place in places:
            value = checkpoint.read(name).clone()  # off the file, which someone may overwrite
            set_module_tensor_to_device(model, place, device, value)
        else:
            unused.append(name)
    head = model.get_output_embeddings() if getattr(config, "tie_word_embeddings", True) else None
    if head:
        embedding = model.get_input_embeddings()
        if head.weight.is_meta:
            head.weight = embedding.weight
        elif embedding.weight.is_meta:
            embedding.weight = head.weight
    _check_tensors(model, [n for n, p in model.named_parameters() if p.is_meta], unused)
    return Loaded(model.to(device).eval(), unused)


def _import(reference: str, folder: Path) -> Any:
    """Imports an `auto_map` class. For `owner/repo--module.Class`, a local copy comes first."""
    local = reference.rpartition("--")[2]
    is_here = (folder / f"{local.rpartition('.')[0]}.py").exists()
    return get_class_from_dynamic_module(local if is_here else reference, str(folder))


def _check_tensors(model: Any, missing: Collection[str], unused: Collection[str]) -> None:
    """Declines a model with tensors missing or dropped.

    transformers only warns of those, and the model would then pass its proof against itself.
    """
    name = type(model).__name__
    if missing:
        raise UnsupportedModelError(
            f"it lacks tensors that {name} would leave random: {some(missing)}"
        )
    modules = dict(model.named_modules())
    dropped = [
        key
        for key in unused
        if _matters(key, modules) or _matters(f"{model.base_model_prefix}.{key}", modules)
    ]
    if dropped:
        raise UnsupportedModelError(
            f"{name} would drop {some(dropped)}. Check that config.json belongs to these weights"
        )


def _matters(key: str, modules: Mapping[str, Any]) -> bool:
    """Whether dropping this tensor would change the logits.

    It would for a bias or scale of a matrix in use, and for a matrix in a layer in use. It would
    not for a mask, or a vision tower.
    """
    if hasattr(modules.get(key.rpartition(".")[0]), "weight"):
        return True
    layer = re.match(r".*?\.\d+(?=\..*weight$)", key)
    return layer is not None and layer[0] in modules
