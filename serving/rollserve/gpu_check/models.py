"""Checkpoints with random weights and the shapes of well-known models, made with no network."""

import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from rollserve.bench.workloads import WORDS
from rollserve.proof import probes

Figures = dict[str, Any]

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim",
)  # fmt: skip


def _config(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    sized = dict(zip(_SIZES, sizes, strict=True))
    return {"model_type": model_type, **sized, "max_position_embeddings": 8192, **others}


SHAPES = {
    # Qwen3-0.6B and Llama-3.1-8B.
    "small": _config("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True),
    "large": _config("llama", 128_256, 4096, 14_336, 32, 32, 8, 128),
    # Two layers of Gemma-2-2B, with a window that a prompt crosses, and two of Falcon-7B.
    "gemma": _config("gemma2", 32_000, 2304, 9216, 2, 8, 4, 256, sliding_window=100),
    "falcon": {"model_type": "falcon", "num_hidden_layers": 2},
}
_TINY = _config("qwen3", 1000, 64, 128, 2, 4, 2, 32)


class CheckError(Exception):
    """What a stage found to be wrong."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


@dataclass(frozen=True)
class Models:
    folder: Path
    is_rehearsal: bool  # every shape is then tiny

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def save(self, shape: str) -> Path:
        """Saves a model in bf16, and returns its folder."""
        values = _TINY if self.is_rehearsal else SHAPES[shape]
        config = transformers.AutoConfig.for_model(**values, bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder := self.folder / shape)
        _tokenizer(config.vocab_size).save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
        return folder


def _tokenizer(size: int) -> Any:
    """Returns one with a token for each word of the workloads, and with text for every token."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = f"The {' '.join(WORDS)} {probes.TEXT}"
    pieces = [
        "<eos>",
        *sorted(splitter.alphabet()),
        *(w for w, _ in splitter.pre_tokenize_str(text)),
    ]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    as_letters = str.maketrans(string.digits, "qwxzjkvbfy")
    for index in range(len(vocabulary), size):
        vocabulary[f"\u0120{index}".translate(as_letters)] = index
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
