"""The streamed pieces, against the library's decoding of the whole."""

import os
from random import Random

import numpy as np
import pytest
from tokenizers import AddedToken, decoders

from infini.loaders import detokenizer
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.text import Text
from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tests.support.text import SPACE, pieces, sentence, streamed, tiny_tokenizer

INVALID = "\N{REPLACEMENT CHARACTER}"
DECODERS = {
    "metaspace": decoders.Metaspace(),
    "metaspace with no prefix": decoders.Metaspace(prepend_scheme="never"),
    "bytes, then metaspace": decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
    "metaspace, then bytes": decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
    "wordpiece": decoders.WordPiece(prefix=SPACE),
    "none": None,
    "rewriting": decoders.Sequence([decoders.Fuse(), decoders.Replace(SPACE * 3, "!")]),
}
EDGES = b"\n A\x80\x9f\xa0\xbf\xc0\xc3\xe0\xe2\xed\xef\xf0\xf4\xf5\xff"
"""The bytes at which the rules of UTF-8 change."""


def from_folder(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Text(ModelFiles(str(folder)))


def from_gguf(tokenizer, folder, kind):
    size = tokenizer.get_vocab_size()
    metadata = tokenizer_metadata(tokenizer, size=size + 2)
    if kind != "gpt2":
        keys = {"model": "llama", "scores": np.zeros(size + 2, np.float32)}
        keys["add_space_prefix"] = kind != "gemma"
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Text(GgufFile(*write_gguf(folder / "m.gguf", metadata)))


def with_added_tokens(kind):
    tokenizer = tiny_tokenizer(kind)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("<\u4e2d x>", "<\xe9>")])
    return tokenizer


def draw(chance, tokenizer):
    """Whole and broken text, edge bytes, special tokens, and ids past the vocabulary."""
    size, ids = tokenizer.get_vocab_size(), []
    spelling = {byte: token for token, byte in detokenizer._BYTE_OF.items()}
    for _ in range(chance.randint(0, 4)):
        text = tokenizer.encode(sentence(chance), add_special_tokens=False).ids
        edges = [
            tokenizer.token_to_id(f"<0x{byte:02X}>") or tokenizer.token_to_id(spelling[byte])
            for byte in chance.choices(EDGES, k=chance.randint(1, 3))
        ]
        rare = [tokenizer.token_to_id("</s>"), *range(size - 2, size + 4)]
        cut = chance.randint(0, len(text))
        ids += chance.choice(
            [
                *(text, text[:cut], text[cut:], edges, [chance.randrange(size)]),
                [*text[:cut], chance.choice(rare), *text[cut:]],
            ]
        )
    return ids


def assert_streams_the_decoding(text, tokenizer):
    chance, word = Random(0), tokenizer.token_to_id("T")
    silent = {None, "<unk>", "<s>", "</s>"}
    for _ in range(600):
        prompt, ids = draw(chance, tokenizer), draw(chance, tokenizer)
        follows_text = any(tokenizer.id_to_token(id) not in silent for id in prompt)
        expected = tokenizer.decode([word] * follows_text + ids)[follows_text:]
        assert streamed(text, prompt, ids) == expected


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma"])
def test_the_pieces_join_to_the_decoding(kind, source, tmp_path):
    tokenizer = with_added_tokens(kind)
    if source == "folder":
        assert_streams_the_decoding(from_folder(tokenizer, tmp_path), tokenizer)
    else:
        assert_streams_the_decoding(from_gguf(tokenizer, tmp_path, kind), tokenizer)


@pytest.mark.parametrize("decoder", DECODERS)
def test_other_decoders(decoder, tmp_path):
    tokenizer = with_added_tokens("llama")
    tokenizer.decoder = DECODERS[decoder]
    assert_streams_the_decoding(from_folder(tokenizer, tmp_path), tokenizer)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_text_is_held_back_only_while_a_later_token_can_change_it(kind, tmp_path):
    tokenizer, chance = tiny_tokenizer(kind), Random(1)
    text = from_folder(tokenizer, tmp_path)
    spelling = {byte: token for token, byte in detokenizer._BYTE_OF.items()}
    bytes_ = [f"<0x{byte:02X}>" if kind == "llama" else spelling[byte] for byte in b"\x80\xa0\xff"]
    low, high, invalid = map(tokenizer.token_to_id, bytes_)
    futures = [[], [invalid], *([id] * count for id in (low, high) for count in (1, 2, 3))]
    for _ in range(600):
        ids = draw(chance, tokenizer)
        outcomes = [tokenizer.decode(ids + future) for future in futures]
        certain = os.path.commonprefix(outcomes)  # noqa: RUF071
        # A true U+FFFD in a run of bytes looks the same as an invalid one.
        assert "".join(pieces(text, [], ids)[:-1]).rstrip(INVALID) == certain.rstrip(INVALID)


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"),
    [
        ("go \uac00\uac00\uac00", "<0xC3> <0xA9> _yes", ["", "", "\xe9 yes", ""]),
        ("go", "_yes <0x0A> <0xE2> _on", [" yes", "", "", f"{INVALID * 2} on", ""]),
        ("go", "<0x0A> <0xFF> <0x41> <0xE2>", ["", INVALID * 2, INVALID, INVALID, ""]),
        ("go" + "</s>" * 20, "_yes <0xE2>", [" yes", "", INVALID]),
        ("", "_yes _on", ["yes", " on", ""]),
    ],
)
def test_byte_fallback(prompt, tokens, expected, tmp_path):
    text = from_folder(tokenizer := tiny_tokenizer("llama"), tmp_path)
    ids = list(map(tokenizer.token_to_id, tokens.replace("_", SPACE).split()))
    assert pieces(text, text.encode(prompt), ids) == expected


@pytest.mark.parametrize("token", ["<0x41>", "<0xFF>", "<0xE2>", "</s>", f"{SPACE}yes"])
def test_each_token_is_decoded_at_most_once(token, tmp_path, monkeypatch):
    text = from_folder(tokenizer := tiny_tokenizer("llama"), tmp_path)
    decode, counts = detokenizer.Vocabulary.decode, []

    def counting(self, tokens, follows_text):
        counts.append(len(tokens))
        return decode(self, tokens, follows_text)

    monkeypatch.setattr(detokenizer.Vocabulary, "decode", counting)
    ids = [tokenizer.token_to_id(token)] * 5000
    assert streamed(text, [], ids) == tokenizer.decode(ids)
    assert sum(counts) <= len(ids)


def test_a_decoder_that_makes_the_library_panic_is_named(tmp_path):
    tokenizer = tiny_tokenizer("llama")
    tokenizer.decoder = decoders.Strip(SPACE, left=1, right=1)
    with pytest.raises(ModelError, match=r"tokenizer\.json: cannot decode token"):
        streamed(from_folder(tokenizer, tmp_path), [], [tokenizer.token_to_id(SPACE)])
