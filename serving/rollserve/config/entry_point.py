"""Whose code a deployment runs."""

from pathlib import Path

from rollserve.config.settings import Settings

BUILT_IN = "rollserve.model"
# LMI has a built-in handler for each of its backends. Ours picks the backend itself.
LMI_BUILT_INS = frozenset(
    f"djl_python.{name}"
    for name in (
        "huggingface",
        "deepspeed",
        "fastertransformer",
        "tensorrt_llm",
        "lmi_vllm.vllm_async_service",
    )
)


def has_own_code(model_dir: Path | None, settings: Settings) -> bool:
    if settings.entry_point:
        return settings.entry_point not in (BUILT_IN, *LMI_BUILT_INS)
    return model_dir is not None and (model_dir / "model.py").is_file()
