"""The text halves of checkpoints that also see or hear. transformers runs their towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollserve.backends.native.families import deepseek, gemma, gemma4, llama, llama4, qwen3_5
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.spec import ModelSpec

_TEXT_FAMILIES: dict[str, Family] = {
    family.name: family
    for module in (deepseek, gemma, gemma4, llama, llama4, qwen3_5)
    for family in module.FAMILIES
}
_WRAPPERS = (
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.model.blocks.", "model.layers."),  # as transformers saves Kimi K2.5
    ("language_model.model.", "model."),
    ("language_model.", ""),
)
_TOWERS = (
    "visual.",
    "vision_tower.",
    "vision_model.",
    "multi_modal_projector.",
    "mm_projector.",
    "connector.",
    "audio_tower.",
    "embed_vision.",
    "embed_audio.",
)


def _text_half(
    name: str, architectures: tuple[str, ...], *text_types: str, tied: bool = False
) -> Family:
    """Returns a family whose `text_config` is of one of these types, by default the first."""

    def text_config(config: Config) -> Config:
        text = Config(config.get("text_config")).with_defaults(model_type=text_types[0])
        if text.get("model_type") == "kimi_k2":  # which is DeepSeek V3 under another name
            text = Config({**text.values, "model_type": "deepseek_v3"})
        text.require("model_type", *text_types)
        # Either config may say so. A stored head that differs from the embedding is used anyway.
        is_tied = config.get("tie_word_embeddings", default=tied) or text.get(
            "tie_word_embeddings", default=False
        )
        return Config({**text.values, "tie_word_embeddings": is_tied, "architectures": None})

    def describe(config: Config) -> ModelSpec:
        text = text_config(config)
        spec = _TEXT_FAMILIES[text.get("model_type")].describe(text)
        layouts = replace(spec.layouts, wrappers=_WRAPPERS)
        return replace(spec, layouts=layouts, unused=spec.unused + _TOWERS)

    return Family(name, architectures, describe, text_config=text_config)


def has_native_images(config: Mapping[str, Any]) -> bool:
    """Whether the native decoder can take this family's images, as embeddings and M-RoPE.

    In Gemma 3, and the larger of Gemma 4, an image's tokens also attend to later ones.
    """
    if config.get("model_type") == "gemma4":
        return not config["text_config"].get("use_bidirectional_attention")
    return config.get("model_type") in ("idefics3", "mistral3", "qwen3_5", "qwen3_5_moe")


FAMILIES = (
    _text_half("gemma3", ("Gemma3ForConditionalGeneration",), "gemma3_text", tied=True),
    _text_half("gemma4", ("Gemma4ForConditionalGeneration",), "gemma4_text", tied=True),
    _text_half("idefics3", ("Idefics3ForConditionalGeneration",), "llama"),
    _text_half(
        "kimi_k25",
        ("Kimi_K25ForConditionalGeneration", "KimiK25ForConditionalGeneration"),
        "deepseek_v3",
        tied=True,
    ),
    _text_half("llama4", ("Llama4ForConditionalGeneration",), "llama4_text"),
    _text_half(
        "mistral3", ("Mistral3ForConditionalGeneration",), "mistral", "ministral3", tied=True
    ),
    _text_half("qwen3_5", ("Qwen3_5ForConditionalGeneration",), "qwen3_5_text"),
    _text_half("qwen3_5_moe", ("Qwen3_5MoeForConditionalGeneration",), "qwen3_5_moe_text"),
)
