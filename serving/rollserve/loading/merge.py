"""Merges a PEFT adapter into its base model, by peft, and saves the result as a checkpoint."""

import gc
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_model
from torch import Tensor

from rollserve.backends.native.families import reference_config_of
from rollserve.backends.peft import read_tensors
from rollserve.backends.standard_folder import link_small_files
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.loading import (
    load_library_class,
    load_own_class,
    own_class_name,
)
from rollserve.backends.transformers.packing import narrowest
from rollserve.errors import StartupError, describe, is_out_of_memory, some
from rollserve.files import read_json, writing
from rollserve.loading import memory
from rollserve.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# How far merging may move the outputs, relative to their norm.
_MAX_ERROR = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LABEL_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")

Loader = Callable[[Checkpoint], Any]


def merge_adapter(base: Checkpoint, adapter: Path, trust_remote_code: bool, into: Path) -> None:
    """Saves the merged model in `into`, reloads it, and compares it with the unmerged one."""
    compat.forbid_hub_kernels()
    shapes = {name: tensor.shape for name, tensor in read_tensors(adapter).items()}
    config = read_json(adapter / "adapter_config.json")
    # In 16 bits, the sum of a weight and a small update loses much of the update.
    fits = 1.25 * 4 * base.num_parameters < memory.free_memory(_CPU)
    dtype = torch.float32 if fits else torch.bfloat16
    memory.require_memory(base.num_parameters * dtype.itemsize, _CPU)
    logger.info("Merging the adapter in %s into its base model, in %s", adapter, dtype)
    is_own = trust_remote_code and own_class_name(base.config) is not None
    try:
        if base.quantized_by:
            raise StartupError(f"it has to be merged, and the base is in {base.quantized_by}")
        if config.get("num_virtual_tokens"):
            raise StartupError(f"{config['peft_type']} adds to the prompt, and not to the weights")
        loaders = _loaders(base, config, _labels(adapter, shapes), dtype, is_own)
        load, model = _load_with_adapter(base, adapter, shapes, loaders)
        expected = _outputs(model)
        model = _merge(model)
        with writing(into):
            _save(model, base, into, is_own)
        del model
        gc.collect()
        actual = _outputs(load(Checkpoint(into)))
        change = float((actual - expected).norm() / expected.norm())
        if math.isnan(change) or change > _MAX_ERROR[dtype]:
            raise StartupError(f"merging it changes the model's outputs, by {change:.2g}")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise StartupError(
            f"Cannot serve the adapter in {adapter}: {describe(error)[:600].rstrip('.')}.\n"
            "Check that option.model_id is its unquantised base model, or serve it by a model.py."
        ) from None
    finally:
        gc.collect()


def _labels(adapter: Path, shapes: Mapping[str, torch.Size]) -> dict[str, Any]:
    """Returns the options that give a classifier its labels, which the base's config lacks."""
    path = adapter / "config.json"
    saved = read_json(path) if path.exists() else {}
    if names := saved.get("id2label"):
        return {"id2label": {int(index): name for index, name in names.items()}}
    for name, shape in shapes.items():
        if name.endswith(_LABEL_HEADS):
            return {"num_labels": shape[0]}
    return {}


def _loaders(
    base: Checkpoint,
    config: Mapping[str, Any],
    labels: Mapping[str, Any],
    dtype: torch.dtype,
    is_own: bool,
) -> Iterator[Loader]:
    """Yields a loader for each class that the adapter may have been trained on, likeliest first."""

    def by_name(name: str, checkpoint: Checkpoint, **options: Any) -> Any:
        model_class = getattr(transformers, name)
        return model_class.from_pretrained(checkpoint.folder, dtype=dtype, **options).eval()

    if name := _AUTO_CLASSES.get(config.get("task_type") or ""):
        yield partial(by_name, name, ignore_mismatched_sizes=True, **labels)
    elif is_own:
        yield lambda checkpoint: load_own_class(checkpoint, checkpoint.config, dtype, _CPU).model
    else:
        trained_on = (config.get("auto_mapping") or {}).get("base_model_class") or ""
        if hasattr(transformers, trained_on):
            yield partial(by_name, trained_on, **labels)
        yield lambda c: load_library_class(c, reference_config_of(c.config), dtype, _CPU).model
        for name in base.config.get("architectures") or ():  # with its vision tower
            if hasattr(transformers, name):
                yield partial(by_name, name)


def _load_with_adapter(
    base: Checkpoint, adapter: Path, shapes: Mapping[str, torch.Size], loaders: Iterator[Loader]
) -> tuple[Loader, Any]:
    """Loads the adapter into the first class whose tensors match it. peft would only warn."""
    failures = []
    for load in loaders:
        try:
            model = load(base)
            _fit_vocabulary(model, shapes)
            model = peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
            found = model.load_adapter(str(adapter), "default", torch_device="cpu")
            if found.unexpected_keys:
                raise StartupError(f"the model has no place for {some(found.unexpected_keys)}")
            if found.missing_keys:
                raise StartupError(f"it lacks {some(found.missing_keys)}")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            model = None
            failures.append(describe(error))
        else:
            return load, model.eval()
    raise StartupError(failures[0])


def _embedding(model: Any) -> Any:
    """Returns the input embedding, or None if a checkpoint's own class does not name it."""
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def _fit_vocabulary(model: Any, shapes: Mapping[str, torch.Size]) -> None:
    """Resizes the embedding to the size at which a fine-tune that added tokens has saved it."""
    embedding = _embedding(model)
    if embedding is None:
        return
    module = next(name for name, child in model.named_modules() if child is embedding)
    for name, shape in shapes.items():
        plain_name = name.replace(".base_layer", "").replace(".token_adapter", "")
        if plain_name.endswith(f"{module}.weight") and shape[0] != len(embedding.weight):
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return


def _merge(model: Any) -> Any:
    """Folds the adapter's updates into the weights.

    A tied head is first untied from the embedding, or an update to one would reach both.
    """
    plain = model.get_base_model()
    embedding, head = _embedding(plain), plain.get_output_embeddings()
    if embedding is None or head is None:
        return model.merge_and_unload(safe_merge=True)
    shared = {id(parameter) for parameter in embedding.parameters()}
    for module in head.modules():
        weight = module._parameters.get("weight")
        if id(weight) in shared:
            module.weight = torch.nn.Parameter(weight.detach().clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        model = model.merge_and_unload(safe_merge=True)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = torch.equal(embedding.weight, head.weight)
    if tied:
        head.weight = embedding.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    return model


def _save(model: Any, base: Checkpoint, into: Path, is_own: bool) -> None:
    for parameter in model.parameters():  # those that the adapter left alone take no more room
        parameter.data = narrowest(parameter.data)
    if is_own:  # whose save_pretrained() may be older than the library's
        save_model(model, str(into / "model.safetensors"), {"format": "pt"})
        changed = ("vocab_size", "tie_word_embeddings")
        config = base.config | {key: getattr(model.config, key) for key in changed}
    else:
        model.generation_config = transformers.GenerationConfig()  # saving refuses some real ones
        model.save_pretrained(into)
        (into / "generation_config.json").unlink(missing_ok=True)
        config = read_json(into / "config.json")
    (into / "config.json").write_text(json.dumps(config))
    link_small_files(into, base.folder)


@torch.no_grad()
def _outputs(model: Any) -> Tensor:
    """Returns the model's first output for a fixed input."""
    token_ids = torch.arange(3, 19)[None]
    target = {"decoder_input_ids": token_ids} if model.config.is_encoder_decoder else {}
    mask = torch.ones_like(token_ids)
    outputs: Tensor = model(input_ids=token_ids, attention_mask=mask, **target)[0]
    return outputs.float()
