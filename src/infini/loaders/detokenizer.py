"""Turns tokens into text as they come.

The pieces, joined, are what the tokenizer decodes from the new tokens alone, with special tokens
skipped. The one difference is that a first word keeps its space if the prompt has any text.
"""

import codecs
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tokenizers import Tokenizer

from infini.loaders.tokenizer_steps import Step, steps

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_INVALID = "\N{REPLACEMENT CHARACTER}"

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""The alphabet in which a byte-level tokenizer spells its tokens."""

_TOKEN_BY_TOKEN = re.compile(
    "(Replace,)*(ByteFallback,)?(Metaspace,|Fuse,(Strip,)?)?|WordPiece,|Metaspace,ByteFallback,"
)
"""The decoders for which a token's text depends only on whether it is the first."""


class Detokenizer(Protocol):
    def push(self, token: int) -> str:
        """Returns the text that no later token can change, and that was not yet returned."""

    def peek(self) -> str:
        """Returns what `finish` would, or nothing in the midst of a character."""

    def finish(self) -> str:
        """Returns the text that was held back."""


class Vocabulary:
    """What the detokenizers of one tokenizer share."""

    def __init__(
        self, tokenizer: Tokenizer, blaming: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self.blaming = blaming
        """Turns the library's failure into an error that names the file."""
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder
        self._tokens: dict[int, str] = {}
        self._steps = "".join(f"{_kind(step)}," for step in steps(self._decoder))
        self.has_byte_fallback = "ByteFallback" in self._steps

    def detokenizer(self, prompt: Sequence[int]) -> Detokenizer:
        if self._steps == "ByteLevel,":
            return _ByteLevel(self)
        kind = _TokenByToken if _TOKEN_BY_TOKEN.fullmatch(self._steps) else _AllAtOnce
        return kind(self, follows_text=any(map(self.token, reversed(prompt))))

    def token(self, id: int) -> str:
        """Returns the token's spelling, or "" for a special token or an unknown id."""
        if (token := self._tokens.get(id)) is None:
            token = self._tokenizer.id_to_token(id) or ""
            with self.blaming(f"cannot decode token {id}"):
                if self._tokenizer.decode([id]) != self._tokenizer.decode([id], False):
                    token = ""
            self._tokens[id] = token
        return token

    def decode(self, tokens: list[str], follows_text: bool) -> str:
        if follows_text:
            tokens = ["a", *tokens]
        text: str = self._decoder.decode(tokens) if self._decoder else " ".join(tokens)
        return text[follows_text:]


def _kind(step: Step) -> str:
    is_wide = step["type"] == "Strip" and (step["start"] > 1 or step["stop"])
    return "WideStrip" if is_wide else str(step["type"])


class _ByteLevel:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._utf8 = vocabulary, _Utf8Decoder("replace")

    def push(self, token: int) -> str:
        spelling = self._vocabulary.token(token)
        try:
            data = bytes(map(_BYTE_OF.__getitem__, spelling))
        except KeyError:  # An added token need not be spelled in the alphabet.
            data = spelling.encode()
        return self._utf8.decode(data)

    def peek(self) -> str:
        return ""

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class _TokenByToken:
    """One invalid byte turns every byte of a run of byte tokens into U+FFFD, even the whole
    characters before it. So a run is held back until it ends or has become invalid."""

    def __init__(self, vocabulary: Vocabulary, follows_text: bool) -> None:
        self._vocabulary, self._follows_text = vocabulary, follows_text
        self._run: list[str] = []
        self._utf8, self._is_invalid = _Utf8Decoder(), False

    def push(self, token: int) -> str:
        if not (spelling := self._vocabulary.token(token)):
            return ""
        if not (byte := self._vocabulary.has_byte_fallback and _BYTE_TOKEN.fullmatch(spelling)):
            return self.finish() + self._decode([spelling])
        if self._is_invalid:
            return _INVALID
        self._run.append(spelling)
        try:
            self._utf8.decode(bytes.fromhex(byte[1]))
        except UnicodeDecodeError:
            text, self._is_invalid = self.finish(), True
            return text
        return ""

    def peek(self) -> str:
        unfinished, _ = self._utf8.getstate()
        if unfinished or not self._run:
            return ""
        return self._vocabulary.decode(self._run, self._follows_text)

    def finish(self) -> str:
        self._is_invalid = False
        if not self._run:
            return ""
        run, self._run = self._run, []
        self._utf8.reset()
        return self._decode(run)

    def _decode(self, tokens: list[str]) -> str:
        text = self._vocabulary.decode(tokens, self._follows_text)
        self._follows_text = True
        return text


class _AllAtOnce:
    """Holds all text back until the end, for a decoder that may rewrite earlier text."""

    def __init__(self, vocabulary: Vocabulary, follows_text: bool) -> None:
        self._vocabulary, self._follows_text = vocabulary, follows_text
        self._tokens: list[str] = []

    def push(self, token: int) -> str:
        if spelling := self._vocabulary.token(token):
            self._tokens.append(spelling)
        return ""

    def peek(self) -> str:
        if not self._tokens:
            return ""
        with self._vocabulary.blaming("cannot decode the answer"):
            return self._vocabulary.decode(self._tokens, self._follows_text)

    def finish(self) -> str:
        text, self._tokens = self.peek(), []
        return text
