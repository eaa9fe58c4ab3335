"""The keys that describe a GGUF file's tokenizer, and the tokens that have a role."""

from typing import Any

import numpy as np

from infini.loaders.files import ModelError
from infini.loaders.gguf import GgufFile

_PREFIX = "tokenizer.ggml."
_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
_END_NAMES = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
}


class TokenizerKeys:
    """Checks each key as it is read."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.architecture = str(file.metadata.get("general.architecture"))
        self.tokens: list[str] = self.get("tokens", list, [])

    def error(self, key: str, problem: object) -> ModelError:
        return self._file.error(_PREFIX + key, problem)

    def get(self, key: str, kind: type, default: object = None) -> Any:
        value = self._file.metadata.get(_PREFIX + key, default)
        if type(value) is not kind:
            names = {str: "text", bool: "a boolean", int: "an integer", list: "an array of texts"}
            due = names.get(kind, "an array of numbers")
            raise self.error(key, "is missing" if value is None else f"needs {due}")
        return value

    def choice(self, key: str, known: dict[str, Any]) -> Any:
        if (name := self.get(key, str)) not in known:
            raise self.error(key, f"needs one of {', '.join(known)}, got {name[:100]!r}")
        return known[name]

    def for_each_token(self, key: str) -> list[Any]:
        values = self.get(key, np.ndarray)
        if len(values) != len(self.tokens):
            raise self.error(key, f"has {len(values)} items for {len(self.tokens)} tokens")
        return values.tolist()  # type: ignore[no-any-return]

    def id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        id: int = self.get(key, int, -1)
        if id in (-1, 2**32 - 1):  # Converters write either for a token that the model lacks.
            return None
        if id < 0 or id >= len(self.tokens) > 0:
            raise self.error(key, f"is {id}, but there are {len(self.tokens)} tokens")
        return id


def end_tokens(file: GgufFile) -> frozenset[int]:
    """Few files say which token ends a turn, so the usual names count too."""
    keys = TokenizerKeys(file)
    named = (id for id, token in enumerate(keys.tokens) if token in _END_NAMES)
    return frozenset(id for id in (*map(keys.id, ("eos", "eot", "eom")), *named) if id is not None)


def special_tokens(file: GgufFile) -> dict[str, str]:
    """Returns the special tokens, keyed by their variables' names in a chat template."""
    keys = TokenizerKeys(file)
    ids = {variable: keys.id(role) for role, variable in _VARIABLES.items()}
    return {variable: keys.tokens[id] for variable, id in ids.items() if id is not None}
