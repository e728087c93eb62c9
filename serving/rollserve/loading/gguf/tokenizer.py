"""Rebuilds the tokenizer that a GGUF file was converted from.

The file has the vocabulary, but only a name for the rules that split text into words.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from rollserve.errors import UnsupportedModelError
from rollserve.loading.gguf.file import GgufFile

_REMEDY = "Set option.tokenizer to the original model's Hub id or folder"
_SPACE = "▁"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, marks: str = "") -> str:
    words = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}{marks}]+"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Rules(NamedTuple):
    """How a byte-level BPE tokenizer prepares text."""

    words: str | None = None  # a pattern, where they are not GPT-2's
    splits_digits: bool = False  # before it finds words
    normalises: bool = False  # to NFC
    ignores_merges: bool = False  # for a word that is in the vocabulary
    adds_bos: bool = False  # unless the file says


# By `tokenizer.ggml.pre`.
_RULES = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2": _Rules(),
        "smollm starcoder refact": _Rules(splits_digits=True),
        "dbrx smaug-bpe": _Rules(_by_letters("{1,3}")),
        "llama-bpe llama3 llama-v3": _Rules(
            _by_letters("{1,3}"), ignores_merges=True, adds_bos=True
        ),
        "qwen2 deepseek-r1-qwen": _Rules(_by_letters(""), normalises=True),
        "qwen35": _Rules(_by_letters("", r"\p{M}"), normalises=True),
        "tekken": _Rules(_by_case(""), ignores_merges=True, adds_bos=True),
        "gpt-4o": _Rules(_by_case("{1,3}", f"{_CONTRACTIONS}?"), ignores_merges=True),
    }.items()
    for name in names.split()
}
_SPECIAL_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
# A file names one EOS, where the original's generation config had several.
_ENDS = {
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "</s>",
}  # fmt: skip


def _get(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{key}", default)


def _tokens(file: GgufFile, *types: TokenType) -> Iterator[tuple[int, str]]:
    """Yields the ids and the texts of the tokens of these types."""
    pairs = zip(_get(file, "tokens", ()), _get(file, "token_type", ()), strict=False)
    return ((index, token) for index, (token, kind) in enumerate(pairs) if kind in types)


def end_token_ids(file: GgufFile) -> list[int]:
    added = _tokens(file, TokenType.CONTROL, TokenType.USER_DEFINED)
    ends = {token: index for index, token in added if token in _ENDS}
    if "<|return|>" in ends:
        ends.pop("<|end|>", None)  # which in gpt-oss ends only one message of a reply
    named = (_get(file, f"{name}_token_id") for name in ("eos", "eot", "eom"))
    return sorted({*ends.values(), *named} - {None})


def write_tokenizer(file: GgufFile, into: Path) -> None:
    """Writes tokenizer.json and tokenizer_config.json, with any chat templates."""
    kind, tokens = _get(file, "model"), _get(file, "tokens")
    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(file)
    elif kind in ("llama", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(file), True
    else:
        raise UnsupportedModelError(f"its tokenizer is of the kind {kind!r}. {_REMEDY}")
    ids = {name: _get(file, f"{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    named = {name: tokens[index] for name, index in ids.items() if index in range(len(tokens))}
    if _get(file, "add_bos_token", adds_bos) and (bos := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(
            [bos, "$A"], [bos, "$A", bos, "$B"], [(bos, ids["bos_token"])]
        )
    tokenizer.save(str(into / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    (into / "tokenizer_config.json").write_text(json.dumps(config | _templates(file)))


def _templates(file: GgufFile) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    templates = {"default": file.metadata[key]} if key in file.metadata else {}
    if not (others := file.metadata.get(f"{key}s")):
        return {"chat_template": templates.get("default")}
    templates |= {name: file.metadata[f"{key}.{name}"] for name in others}
    return {"chat_template": [{"name": n, "template": text} for n, text in templates.items()]}


def _byte_level(file: GgufFile) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether it usually adds a BOS."""
    if (name := _get(file, "pre")) not in _RULES:
        raise UnsupportedModelError(f"its pre-tokenizer, {name!r}, is unknown. {_REMEDY}")
    rules = _RULES[name]
    vocabulary = _vocabulary(_get(file, "tokens"))
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(file), ignore_merges=rules.ignores_merges))
    steps: list[Any] = [Digits(individual_digits=True)] if rules.splits_digits else []
    if rules.words:
        steps.append(Split(Regex(rules.words), "isolated"))
    steps.append(ByteLevel(add_prefix_space=False, use_regex=not rules.words))
    tokenizer.pre_tokenizer, tokenizer.decoder = Sequence(steps), decoders.ByteLevel()
    if rules.normalises:
        tokenizer.normalizer = normalizers.NFC()
    _add_tokens(tokenizer, file, _get(file, "tokens"))
    return tokenizer, rules.adds_bos


def _sentencepiece(file: GgufFile) -> Tokenizer:
    # The converter writes an added token's spaces as they are, and not as the pieces have them.
    tokens = [
        token.replace(" ", _SPACE) if token.isspace() else token for token in _get(file, "tokens")
    ]
    vocabulary, unknown = _vocabulary(tokens), dict(_tokens(file, TokenType.UNKNOWN))
    merges = _merges(file) or _implied_merges(file, vocabulary)
    unknown_token = next(iter(unknown.values()), None)
    model = models.BPE(
        vocabulary, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=True
    )
    tokenizer, adds_space = Tokenizer(model), _get(file, "add_space_prefix", True)
    steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    if adds_space:  # after each special token too, as in llama.cpp
        steps.insert(0, normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(adds_space))])
    _add_tokens(tokenizer, file, tokens)
    return tokenizer


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in reversed(list(enumerate(tokens)))}


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in _get(file, "merges", ()))
    return [(left, right) for left, _, right in pairs]


def _implied_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that make a third, and first those that score highest."""
    scores = _get(file, "scores")
    ranked = sorted(_tokens(file, TokenType.NORMAL), key=lambda pair: -scores[pair[0]])
    halves = ((token[:at], token[at:]) for _, token in ranked for at in range(1, len(token)))
    return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]


def _add_tokens(tokenizer: Tokenizer, file: GgufFile, tokens: list[str]) -> None:
    """Adds the tokens that are matched whole, before the text is split."""
    special = dict(_tokens(file, TokenType.CONTROL, TokenType.UNKNOWN))
    # Phi-3's swallow the white space after them, which GGUF does not record.
    is_phi3 = file.architecture == "phi3" and _get(file, "model") == "llama"
    added = []
    for index in sorted(special | dict(_tokens(file, TokenType.USER_DEFINED))):
        token = tokens[index]
        strips = is_phi3 and token not in ("<s>", "<unk>", "<|endoftext|>")
        is_spaces = not token.strip(_SPACE)  # Gemma's, which match once spaces have been replaced
        added.append(
            AddedToken(token, special=index in special, normalized=is_spaces, rstrip=strips)
        )
    tokenizer.add_tokens(added)
