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
# Some files mark these as ordinary tokens. Only "</s>" ever is one, as in Qwen's vocabulary.
_MARKERS = (_ENDS - {"</s>"}) | {"<|im_start|>", "<start_of_turn>"}


def _get(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{key}", default)


def _tokens(file: GgufFile, *types: TokenType) -> Iterator[tuple[int, str]]:
    """Yields the ids and the texts of the tokens of these types."""
    pairs = zip(_get(file, "tokens", ()), _get(file, "token_type", ()), strict=False)
    for index, (token, kind) in enumerate(pairs):
        is_mislabelled = kind == TokenType.NORMAL and token in _MARKERS
        if (TokenType.CONTROL if is_mislabelled else kind) in types:
            yield index, token


def end_token_ids(file: GgufFile) -> list[int]:
    added = _tokens(file, TokenType.CONTROL, TokenType.USER_DEFINED)
    ends = {token: index for index, token in added if token in _ENDS}
    if "<|return|>" in ends:
        ends.pop("<|end|>", None)  # which in gpt-oss ends only one message of a reply
    named = (_get(file, f"{name}_token_id") for name in ("eos", "eot", "eom"))
    return sorted({*ends.values(), *named} - {None})


def write_tokenizer(file: GgufFile, into: Path) -> None:
    """Writes tokenizer.json and tokenizer_config.json."""
    if (kind := _get(file, "model")) == "gpt2":
        tokenizer = _byte_level(file)
    elif kind in ("llama", "gemma4"):
        tokenizer = _sentencepiece(file)
    else:
        raise UnsupportedModelError(f"its tokenizer is of the kind {kind!r}. {_REMEDY}")
    if bos := _added_bos(file):
        tokenizer.post_processor = processors.TemplateProcessing(
            [bos, "$A"], [bos, "$A", bos, "$B"], [(bos, _get(file, "bos_token_id"))]
        )
    tokenizer.save(str(into / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **_special_tokens(file)}
    (into / "tokenizer_config.json").write_text(json.dumps(config))


def write_chat_templates(file: GgufFile, into: Path) -> None:
    """Writes each to the file where transformers looks for it, whichever tokenizer is used."""
    key, bos = "tokenizer.chat_template", _added_bos(file)
    paths = {key: into / "chat_template.jinja"} if key in file.metadata else {}
    for name in file.metadata.get(f"{key}s", ()):
        paths[f"{key}.{name}"] = into / "additional_chat_templates" / Path(f"{name}.jinja").name
    for own_key, path in paths.items():
        template = file.metadata[own_key]
        # llama.cpp adds the BOS to a rendered chat, so Unsloth takes it out of the template.
        if bos and bos not in template and "bos_token" not in template:
            template = "{{ bos_token }}" + template
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, "utf-8")


def _special_tokens(file: GgufFile) -> dict[str, str]:
    tokens = _get(file, "tokens", ())
    ids = {name: _get(file, f"{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    return {name: tokens[index] for name, index in ids.items() if index in range(len(tokens))}


def _added_bos(file: GgufFile) -> str | None:
    """Returns the token that begins every prompt, if one does."""
    kind, rules = _get(file, "model"), _RULES.get(_get(file, "pre"), _Rules())
    adds_bos = _get(file, "add_bos_token", kind == "llama" or rules.adds_bos)
    # Gemma 4 needs it, though some of its published files say otherwise.
    return _special_tokens(file).get("bos_token") if adds_bos or kind == "gemma4" else None


def _byte_level(file: GgufFile) -> Tokenizer:
    if (name := _get(file, "pre")) not in _RULES:
        problem = (
            f"its pre-tokenizer, {name!r}, is unknown" if name else "it names no pre-tokenizer"
        )
        raise UnsupportedModelError(f"{problem}. {_REMEDY}")
    # Granite 3 has Refact's vocabulary, by which the converter knows it, but no rule for digits.
    is_granite_3 = name == "refact" and file.architecture.startswith("granite")
    rules = _RULES["gpt-2" if is_granite_3 else name]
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
    return tokenizer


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
