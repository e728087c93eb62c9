"""Keeps LoRA off the output head. Each of vLLM's workers imports this before it loads the model.

vLLM scores a prompt through the head with the adapter indices of the whole batch's sampled rows.
That applies other requests' adapters to it, or indexes out of bounds and kills the engine.
"""

from typing import Any

from vllm.lora import model_manager


def _but_for_the_head(check: Any) -> Any:
    return lambda name, *others: "lm_head" not in name and check(name, *others)


model_manager.is_supported_lora_module = _but_for_the_head(model_manager.is_supported_lora_module)
model_manager.is_in_target_modules = _but_for_the_head(model_manager.is_in_target_modules)


class WorkerExtension:
    """What `worker_extension_cls` names, so that this module is imported."""
