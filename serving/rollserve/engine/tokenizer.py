"""A Hugging Face tokenizer, as the server uses it from several threads at once."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

_CHARS_PER_TOKEN = 8  # a first guess, above that of nearly all text

# Marks a place in a text that no token may span. It is letters, which a chat template passes on
# as they are, and random, so that no caller's text has it.
BREAK = secrets.token_hex(8)

# Byte-level BPE spells a byte as itself if that is printable, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        backend = _rust_decoder_of(pretrained)
        # The clean-up rewrites earlier text (" ," to ","), which a stream cannot take back.
        self.decode: Callable[[Sequence[int]], str] = (
            partial(backend.decode, skip_special_tokens=False)
            if backend
            else partial(pretrained.decode, clean_up_tokenization_spaces=False)
        )
        # Then a token of whole characters has the same text after any other.
        self.is_byte_level = bool(backend) and type(backend.decoder).__name__ == "ByteLevel"
        self.decode_one = lru_cache(maxsize=1 << 16)(lambda token_id: self.decode([token_id]))
        added = getattr(pretrained, "added_tokens_decoder", {})
        marked = (token_id for token_id, token in added.items() if token.special)
        self.special_ids = frozenset([*pretrained.all_special_ids, *marked])
        self.added_tokens = {token_id: token.content for token_id, token in added.items()}
        names = pretrained.convert_ids_to_tokens(list(self.special_ids))
        self.special_tokens: dict[str, int] = dict(zip(names, self.special_ids, strict=True))
        # How many tokens, such as BOS, it puts before any text. Asking it to truncate instead would
        # change its state under the other threads.
        bare, framed = self._plainly("a"), self._plainly("a", framed=True)
        self._newline = self._plainly("\n")
        starts = (i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        self._leading: list[int] = framed[: next(starts, 0)]
        self._letter = bare[-1:]
        self.letter = bare[-1] if bare else 0  # a token that any model has met
        self.piece = lru_cache(maxsize=1 << 16)(self._piece)

    def encode(self, text: str, limit: int, framed: bool = True) -> list[int] | None:
        """Returns a text's tokens, or None if its beginning alone has far more than `limit`.

        The work is in proportion to the limit, so a huge prompt holds nobody up. A text that is not
        to be `framed` has its BOS and the like already, from a chat template.
        """
        size = 2 * (limit + 16) * _CHARS_PER_TOKEN
        while size < len(text):
            if len(self._encode(text[:size])) > 2 * (limit + 16):
                return None
            size *= 2
        return self._encode(text, framed)

    def encode_tail(self, text: str, count: int, framed: bool = True) -> list[int]:
        """Returns at most `count` tokens: the leading special ones, then the end of the text."""
        size = 2 * (count + 16) * _CHARS_PER_TOKEN
        while len(ids := self._encode(text[-size:], framed)) <= 2 * (count + 16):
            if size >= len(text):
                break
            size *= 2
        if len(ids) <= count:
            return ids
        leading = min(len(self._leading), count - 1) if framed else 0
        return ids[:leading] + ids[leading - count :]

    def encode_within(self, text: str) -> list[int]:
        """Returns the tokens of a short text that does not begin a prompt."""
        return self._continuing(text)[1]

    def spans(self, text: str, framed: bool) -> Iterator[tuple[int, int, int]]:
        """Yields each token of a text, with its start and stop there, not counting any BREAK."""
        offset = 0
        for index, piece in enumerate(text.split(BREAK)):
            before, ids = self._continuing(piece) if index else ("", self._encode(piece, framed))
            places = self.pretrained(
                before + piece,
                add_special_tokens=framed and not index,
                return_offsets_mapping=True,
                verbose=False,
            ).offset_mapping
            shift = offset - len(before)
            for token_id, (start, stop) in zip(ids, places[len(places) - len(ids) :], strict=True):
                yield token_id, start + shift, stop + shift
            offset += len(piece)

    def spell(self, token_id: int) -> str:
        """Returns a token's text out of context, with U+FFFD for any part of a character."""
        return self.piece(token_id).decode(errors="replace")

    def _piece(self, token_id: int) -> bytes:
        # Behind a letter, since some decoders drop the space that a text begins with.
        text = self.decode([*self._letter, token_id]).removeprefix(self.decode(self._letter))
        if "\ufffd" in text:
            name = self.pretrained.convert_ids_to_tokens(token_id)
            if byte := re.fullmatch(r"<0x(\w\w)>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _encode(self, text: str, framed: bool = True) -> list[int]:
        """Encodes a text. One that begins with its own BOS is not given a second."""
        first, *rest = text.split(BREAK)
        token_ids, count = self._plainly(first, framed), len(self._leading)
        if framed and token_ids[count : 2 * count] == self._leading:
            del token_ids[:count]
        return token_ids + [token_id for piece in rest for token_id in self._continuing(piece)[1]]

    def _continuing(self, piece: str) -> tuple[str, list[int]]:
        """Returns the prefix that a piece from inside a text is encoded behind, and its tokens.

        That is a newline, without which SentencePiece would begin the piece with a space.
        """
        both, count = self._plainly("\n" + piece), len(self._newline)
        return ("\n", both[count:]) if both[:count] == self._newline else ("", self._plainly(piece))

    def _plainly(self, text: str, framed: bool = False) -> list[int]:
        return list(self.pretrained.encode(text, add_special_tokens=framed, verbose=False))


def _rust_decoder_of(pretrained: Any) -> Any:
    """Returns the Rust tokenizer, or None if there is none or the class decodes in its own way.

    transformers' generic `decode` only passes the tokens on to it, at several times the cost.
    """
    modules = (getattr(pretrained, name).__module__ for name in ("decode", "_decode"))
    is_generic = all(module.startswith("transformers.tokenization_") for module in modules)
    return getattr(pretrained, "backend_tokenizer", None) if is_generic else None
