"""Gives tokenizers back the methods that handlers call, and that transformers 5 has dropped.

Without them such a handler would load, pass `/ping`, and fail every request.
"""

from types import ModuleType
from typing import Any

import wrapt

_POSITIONAL = ("add_special_tokens", "padding", "truncation", "max_length", "stride")


def restore_when_imported() -> None:
    """Restores them once anything imports transformers, which many handlers never do."""
    wrapt.register_post_import_hook(_restore, "transformers.tokenization_utils_base")


def _restore(module: ModuleType) -> None:
    for method in (encode_plus, batch_encode_plus):
        if not hasattr(module.PreTrainedTokenizerBase, method.__name__):
            setattr(module.PreTrainedTokenizerBase, method.__name__, method)


def encode_plus(self: Any, text: Any, text_pair: Any = None, *given: Any, **options: Any) -> Any:
    """Encodes one text or pair. Unlike a call, it takes a list for one text's tokens or ids."""
    options = _translated(given, options)
    if not options.get("is_split_into_words"):
        text, text_pair = _as_text(self, text), text_pair and _as_text(self, text_pair)
    return self(text, text_pair, **options)


def batch_encode_plus(self: Any, batch_text_or_text_pairs: Any, *given: Any, **options: Any) -> Any:
    """Encodes a list of texts, or of pairs."""
    options = _translated(given, options)
    items = list(batch_text_or_text_pairs)
    first = items[0][0] if options.get("is_split_into_words") else items[0]
    if isinstance(first, str):
        return self(items, **options)
    return self(*map(list, zip(*items, strict=True)), **options)


def _as_text(tokenizer: Any, given: Any) -> str:
    """Returns a text as it is, or the text that has these tokens or ids."""
    if isinstance(given, str):
        return given
    ids = [tokenizer.convert_tokens_to_ids(t) if isinstance(t, str) else int(t) for t in given]
    text: str = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if tokenizer.encode(text, add_special_tokens=False) != ids:
        raise ValueError("encode_plus was given tokens that no text has. Give it the text.")
    return text


def _translated(given: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Names the positional arguments, and replaces `pad_to_max_length`, which is now ignored."""
    options |= zip(_POSITIONAL, given, strict=False)
    if options.pop("pad_to_max_length", False) and not options.get("padding"):
        options["padding"] = "max_length" if options.get("max_length") else "longest"
        options.setdefault("truncation", bool(options.get("max_length")))
    return options
