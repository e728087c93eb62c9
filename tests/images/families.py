"""Tiny seeded vision checkpoints with their processors, and plain transformers as their oracle."""

import base64
import io
import json
from copy import deepcopy

import numpy as np
import torch
import transformers
from PIL import Image

from rollserve.backends.transformers.image_processor import processor_class
from tests.support import tiny

MARKERS = """<image> <fake_token_around_image> <global-img> <end_of_utterance> <boi> <eoi>
[IMG] [IMG_BREAK] [IMG_END] <|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|> <|video|>
<audio>""".split()  # noqa: SIM905
MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
ID = {name: tiny.VOCAB_SIZE + index for index, name in enumerate(MARKERS)}
TEMPLATE = """{{ bos_token }}{% for m in messages %}[{{ m.role }}]
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- part.text if part.type == "text" else "IMAGE" }}{% endfor %}{% endif %}
{%- endfor %}[assistant]"""

_VIT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SQUARE = _VIT | {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 72, "patch_size": 8, "num_position_embeddings": 16}
_QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"],
    "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"],
    "vision_end_token_id": ID["<|vision_end|>"],
}
_QWEN_PIXELS = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}
_QWEN_TEXT = {"hidden_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 18}
_QWEN_TEXT |= {"intermediate_size": 50, "num_hidden_layers": 2, "max_position_embeddings": 256}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50, "mrope_section": [3, 3, 3]}}
_GEMMA4_TOWER = _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128}


def _qwen(model_type, text, **tower):
    return {
        "model_type": model_type,
        "text": text,
        "config": _QWEN_IDS | {"vision_config": _QWEN_TOWER | tower},
        "pixels": ("Qwen2VL", _QWEN_PIXELS),
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    }


def _gemma4(**text):
    text_type, values = tiny.VARIANTS["gemma4"]
    return {
        "model_type": "gemma4",
        "text": (text_type, values | {"vocab_size_per_layer_input": max(ID.values()) + 1} | text),
        "config": {"image_token_id": ID["<image>"], "vision_config": _GEMMA4_TOWER},
        "pixels": ("Gemma4", {"max_soft_tokens": 70}),
        "placeholder": "<image>",
    }


FAMILIES = {
    "idefics3": {
        "model_type": "idefics3",
        "text": tiny.VARIANTS["llama"],
        "config": {"image_token_id": ID["<image>"], "scale_factor": 2, "vision_config": _SQUARE},
        "pixels": (
            "Idefics3",
            {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        ),
        "processor": {"image_seq_len": 4},
        "placeholder": "<image>",
    },
    "mistral3": {
        "model_type": "mistral3",
        "text": ("mistral", tiny.VARIANTS["mistral"][1] | {"sliding_window": None}),
        "config": {"image_token_index": ID["[IMG]"], "vision_config": _SQUARE | {"image_size": 64}},
        "pixels": ("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 8}),
        "processor": {"patch_size": 8, "spatial_merge_size": 2},
        "placeholder": "[IMG]",
    },
    "gemma3": {
        "model_type": "gemma3",
        "text": tiny.VARIANTS["gemma3"],
        "config": {
            "image_token_index": ID["<image>"],
            "mm_tokens_per_image": 4,
            "vision_config": _SQUARE,
        },
        "pixels": ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "processor": {"image_seq_length": 4},
        "placeholder": "<boi>",
    },
    "gemma4": _gemma4(),
    "gemma4-bidirectional": _gemma4(use_bidirectional_attention="vision"),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        ("qwen2_5_vl_text", _QWEN_TEXT | _MROPE),
        window_size=32,
        fullatt_block_indexes=[1],
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl", ("qwen3_vl_text", _QWEN_TEXT | _MROPE), deepstack_visual_indexes=[0]
    ),
    "qwen3_5": _qwen("qwen3_5", tiny.VARIANTS["qwen3_5"]),
}
NATIVE = ("idefics3", "mistral3", "gemma4", "qwen3_5")


def picture(seed, size=(48, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A user's message, of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


class VisionOracle:
    """A family's checkpoint in a folder, and transformers' replies from it."""

    def __init__(self, name, folder, **text):
        family = deepcopy(FAMILIES[name])
        self.folder, self.placeholder = folder, family["placeholder"]
        names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")
        self.tokenizer = tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=deepcopy(tiny.byte_level_tokenizer().backend_tokenizer),
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
        )
        tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
        if name.startswith("gemma"):
            tokenizer._set_model_specific_special_tokens(names)
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", self.placeholder)
        tokenizer.save_pretrained(folder)
        if name.startswith("gemma"):
            tiny.edit_json(folder / "tokenizer_config.json", **names)

        text_type, values = family["text"]
        ids = {
            "vocab_size": len(tokenizer),
            "pad_token_id": 1,
            "eos_token_id": 1,
            "bos_token_id": 0,
        }
        config = transformers.AutoConfig.for_model(
            family["model_type"],
            text_config=values | ids | text | {"model_type": text_type},
            **family["config"],
        )
        self.model = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config))
        self.model.save_pretrained(folder)

        kind, options = family["pixels"]
        pixels = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
        pixels.save_pretrained(folder)
        (folder / "processor_config.json").write_text(
            json.dumps(own := family.get("processor", {}))
        )
        whole = processor_class(config)
        parts = dict.fromkeys(whole.get_attributes()) | {
            "image_processor": pixels,
            "tokenizer": tokenizer,
        }
        # Its video processor would need torchvision.
        lenient = type("Lenient", (whole,), {"check_argument_for_proper_class": lambda *_: None})
        self.processor = lenient(**parts, **own)

    def reply(self, *parts, count=8, before="<s>[user]", after="[assistant]"):
        """Returns the prompt's length, and the reply's tokens with their log-probabilities."""
        text = "".join(part if isinstance(part, str) else self.placeholder for part in parts)
        images = [part for part in parts if not isinstance(part, str)] or None
        inputs = self.processor(
            images=images,
            text=[before + text + after],
            add_special_tokens=False,
            return_tensors="pt",
        )
        self.model.base_model.rope_deltas = None
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, tokens = torch.cat(output.logits).log_softmax(1).max(1)
        return inputs["input_ids"].shape[1], tokens.tolist(), logprobs.tolist()
