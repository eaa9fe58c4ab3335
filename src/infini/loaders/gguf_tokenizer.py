"""The tokenizer that a GGUF file describes in its keys."""

from infini.loaders.gguf import GgufFile

_PREFIX = "tokenizer.ggml."
_END_NAMES = frozenset(
    (
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<end_of_turn>",
    )
)


def end_tokens(file: GgufFile) -> frozenset[int]:
    """Few files say which token ends a turn, so the usual names count too."""
    stated = [file.metadata.get(f"{_PREFIX}{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = file.metadata.get(f"{_PREFIX}tokens")
    named = (
        [id for id, token in enumerate(tokens) if token in _END_NAMES]
        if isinstance(tokens, list)
        else []
    )
    return frozenset(id for id in (*stated, *named) if type(id) is int)
