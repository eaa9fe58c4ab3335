"""Builds a GGUF file's tokenizer, so that it gives the ids of the model's tokenizer.json."""

import itertools
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from infini.core import memory
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_tokenizer import TokenizerKeys

MAX_CHARACTERS = 1 << 22
"""The limit for all tokens together. Gemma's have 1.5 million."""
MAX_TOKEN_CHARACTERS = 1024
MAX_ADDED_CHARACTERS = 1 << 18
"""The limit for all added tokens together. Gemma's have about 75,000."""
MAX_PIECE_CHARACTERS, MAX_MERGES = 128, 1 << 20
"""The limits for SentencePiece, whose merges we derive. Gemma needs 31, and half a million."""

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_BLANKS}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    signs = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{signs}|{_BLANKS}"


TEKKEN_PATTERN = _cased_words(1)


class _Splitting(NamedTuple):
    pattern: str | None = None
    """The regular expression that splits text into words, if it is not GPT-2's."""
    single_digits: bool = False
    ignore_merges: bool = False
    nfc: bool = False
    add_bos: bool = False


_SPLITTINGS = {
    "dbrx": _Splitting(_words(3)),
    "deepseek-r1-qwen": _Splitting(_words(1), nfc=True),
    "gpt-2": _Splitting(),
    "gpt-4o": _Splitting(_cased_words(3, f"{_CONTRACTION}?")),
    "llama-bpe": _Splitting(_words(3), ignore_merges=True, add_bos=True),
    "qwen2": _Splitting(_words(1), nfc=True),
    "qwen35": _Splitting(_words(1, r"\p{L}\p{M}"), nfc=True),
    "refact": _Splitting(single_digits=True),
    "smollm": _Splitting(single_digits=True),
    "starcoder": _Splitting(single_digits=True),
    "tekken": _Splitting(TEKKEN_PATTERN, ignore_merges=True, add_bos=True),
}


def read_tokenizer(file: GgufFile) -> Tokenizer:
    keys = TokenizerKeys(file)
    build = keys.choice("model", {"gpt2": _byte_level, "llama": _sentencepiece})
    if not keys.tokens:
        raise keys.error("tokens", "is missing or empty")
    lengths = list(map(len, keys.tokens))
    _limit(keys, "all tokens together have", sum(lengths), MAX_CHARACTERS)
    _limit(keys, "a token has", max(lengths), MAX_TOKEN_CHARACTERS)
    memory.require(len(lengths) << 10, "for the tokenizer")  # The library would abort.
    types = [  # Older converters gave Phi-3's padding the type of the unknown token.
        _UNUSED if kind == _UNKNOWN and keys.tokens[id] == f"[PAD{id}]" else kind
        for id, kind in enumerate(keys.for_each_token("token_type"))
    ]
    tokenizer: Tokenizer = build(keys, types)
    return tokenizer


def _limit(keys: TokenizerKeys, subject: str, count: int, most: int) -> None:
    if count > most:
        raise keys.error("tokens", f"{subject} {count:,} characters, over the limit of {most:,}")


def _byte_level(keys: TokenizerKeys, types: list[int]) -> Tokenizer:
    splitting = keys.choice("pre", _SPLITTINGS)
    if keys.get("pre", str) == "refact" and keys.architecture.startswith("granite"):
        splitting = _Splitting()  # The converter's test text does not tell the two apart.
    vocabulary = _vocabulary(keys.tokens, types)
    merges = []  # A bad one would make the library panic, which writes to standard error.
    for merge in keys.get("merges", list, []):
        left, _, right = merge.partition(" ")
        if not (left + right in vocabulary and left in vocabulary and right in vocabulary):
            raise keys.error("merges", f"{merge[:100]!r} needs to join two tokens into a third")
        merges.append((left, right))
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.ignore_merges))
    if keys.get("normalizer.nfc", bool, splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * splitting.single_digits
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    _add_tokens(tokenizer, keys, keys.tokens, types)
    _add_ends(tokenizer, keys, splitting.add_bos)
    return tokenizer


def _sentencepiece(keys: TokenizerKeys, types: list[int]) -> Tokenizer:
    tokens, scores = list(keys.tokens), keys.for_each_token("scores")
    # The converter turns Gemma's runs of space marks into spaces. They merge before all else.
    runs = [
        id for id, kind in enumerate(types) if kind == _USER_DEFINED and not tokens[id].strip(" ")
    ]
    for id in runs:
        tokens[id] = tokens[id].replace(" ", _SPACE)
    runs.sort(key=lambda id: -len(tokens[id]))
    normal = [id for id, kind in enumerate(types) if kind == _NORMAL]
    normal.sort(key=lambda id: -scores[id])
    vocabulary = _vocabulary(tokens, types)
    merges = _merges(keys, [tokens[id] for id in runs + normal], vocabulary)
    unknown_id = types.index(_UNKNOWN) if _UNKNOWN in types else keys.id("unknown")
    unknown = None if unknown_id is None else tokens[unknown_id]
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    prefixes = keys.get("add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", left=1)] * prefixes
    )
    _add_tokens(tokenizer, keys, tokens, types, keys.architecture == "phi3")
    _add_ends(tokenizer, keys, add_bos=True)
    return tokenizer


def _merges(
    keys: TokenizerKeys, ranked: list[str], vocabulary: dict[str, int]
) -> list[tuple[str, str]]:
    """Derives the BPE merges, which SentencePiece does not list. Any two tokens merge if together
    they spell a third."""
    _limit(keys, "a token has", max(map(len, ranked), default=0), MAX_PIECE_CHARACTERS)
    pairs = (
        (left, right)
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    )
    merges = list(itertools.islice(pairs, MAX_MERGES + 1))
    if len(merges) > MAX_MERGES:
        raise keys.error("tokens", f"they make more than the limit of {MAX_MERGES:,} merges")
    return merges


def _vocabulary(tokens: list[str], types: list[int]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens) if types[id] != _UNUSED}


def _add_tokens(
    tokenizer: Tokenizer,
    keys: TokenizerKeys,
    tokens: list[str],
    types: list[int],
    is_phi3: bool = False,
) -> None:
    """Adds the special and user-defined tokens. Most of Phi-3's strip the whitespace after them,
    although the file does not say so."""
    kinds = (_UNKNOWN, _CONTROL, _USER_DEFINED)
    added = {token: kind for token, kind in zip(tokens, types, strict=True) if kind in kinds}
    _limit(keys, "the added tokens have", sum(map(len, added)), MAX_ADDED_CHARACTERS)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=kind != _USER_DEFINED,
            )
            for token, kind in added.items()
        ]
    )


def _add_ends(tokenizer: Tokenizer, keys: TokenizerKeys, add_bos: bool) -> None:
    ends = {
        role: id
        for role, default in (("bos", add_bos), ("eos", False))
        if keys.get(f"add_{role}_token", bool, default) and (id := keys.id(role)) is not None
    }
    pieces = [piece for piece in ("bos", "$A", "eos") if piece in ("$A", *ends)]
    tokenizer.post_processor = TemplateProcessing(pieces, special_tokens=list(ends.items()))
