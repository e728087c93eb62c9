"""Gives tokenizers back the methods that handlers call, and that transformers 5 has dropped.

Without them such a handler would load, pass `/ping`, and fail every request.
"""

from types import ModuleType
from typing import Any

import wrapt


def restore_when_imported() -> None:
    """Restores them once anything imports transformers, which many handlers never do."""
    wrapt.register_post_import_hook(_restore, "transformers.tokenization_utils_base")


def _restore(module: ModuleType) -> None:
    for method in (encode_plus, batch_encode_plus):
        if not hasattr(module.PreTrainedTokenizerBase, method.__name__):
            setattr(module.PreTrainedTokenizerBase, method.__name__, method)


def encode_plus(
    self: Any, text: Any, text_pair: Any = None, add_special_tokens: bool = True, **options: Any
) -> Any:
    """Encodes one text or pair. Unlike a call, it takes a list for one text's tokens."""
    options = _with_padding(options) | {"add_special_tokens": add_special_tokens}
    if not isinstance(text, str):
        options["is_split_into_words"] = True
    return self(text, text_pair, **options)


def batch_encode_plus(
    self: Any, batch_text_or_text_pairs: Any, add_special_tokens: bool = True, **options: Any
) -> Any:
    """Encodes a list of texts, or of pairs."""
    options = _with_padding(options) | {"add_special_tokens": add_special_tokens}
    items = list(batch_text_or_text_pairs)
    depth = 2 if options.get("is_split_into_words") else 1
    first = items[0] if depth == 1 else items[0][0]
    if isinstance(first, str):
        return self(items, **options)
    return self(*map(list, zip(*items, strict=True)), **options)


def _with_padding(options: dict[str, Any]) -> dict[str, Any]:
    """Translates `pad_to_max_length`, which went with them and would now be ignored."""
    if options.pop("pad_to_max_length", False) and not options.get("padding"):
        options["padding"] = "max_length" if options.get("max_length") else "longest"
        options.setdefault("truncation", bool(options.get("max_length")))
    return options
