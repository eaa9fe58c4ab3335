"""Reads the values of a JSON object or of a GGUF file's metadata, with checks."""

import json
from typing import Any

from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile

MAX_LAYERS = 1 << 12
MAX_HEAD_SIZE = 1 << 10
MAX_EXPERTS = 1 << 12


class Fields:
    """`null` counts as absent."""

    def __init__(self, model: ModelFiles | GgufFile, name: str, values: dict[str, Any]) -> None:
        self._model, self._name, self.values = model, name, values

    def having(self, values: dict[str, Any]) -> "Fields":
        """Other values, whose faults are reported in the same place."""
        return Fields(self._model, self._name, values)

    def require(self, holds: bool, key: str, rule: str) -> None:
        if not holds:
            got = repr(self.values[key])[:80] if key in self.values else "nothing"
            raise self._model.error(self._name, f"{key!r} needs {rule}, got {got}")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 30
    ) -> int:
        value = self.get(key, default)
        rule = f"a whole number from {least} to {most}"
        self.require(type(value) in (int, float) and least <= value <= most, key, rule)
        self.require(value % 1 == 0, key, rule)
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(_is_real(value), key, "a number from 1e-30 to 1e30")
        return float(value)

    def reals(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        is_valid = isinstance(values, list) and len(values) == count and all(map(_is_real, values))
        self.require(is_valid, key, f"{count} numbers from 1e-30 to 1e30")
        return list(map(float, values))

    def for_each(self, key: str, layers: int, default: int) -> list[int]:
        """A GGUF file may have one count for all layers, or one for each."""
        values = self.get(key, default)
        values = values if isinstance(values, list) else [values] * layers
        is_valid = all(isinstance(value, int) and value >= 0 for value in values)
        rule = f"a whole number, or one for each of the {layers} blocks"
        self.require(is_valid and len(values) == layers, key, rule)
        return [int(value) for value in values]

    def pair(self, key: str, default: list[int] | None = None) -> tuple[int, int]:
        value = self.get(key, default)
        is_pair = isinstance(value, list) and len(value) == 2
        is_valid = is_pair and all(type(size) is int and size > 0 for size in value)
        self.require(is_valid, key, "two positive whole numbers")
        return value[0], value[1]

    def flag(self, key: str, default: bool = False) -> bool:
        self.require(type(self.get(key, default)) is bool, key, "true or false")
        return bool(self.get(key, default))

    def choice(
        self, key: str, choices: tuple[str, ...], default: str | None = None, any_case: bool = False
    ) -> str:
        value = self.get(key, default)
        value = value.lower() if any_case and isinstance(value, str) else value
        self.require(value in choices, key, f"one of {', '.join(choices)}")
        return str(value)

    def fixed(self, key: str, value: object) -> None:
        """Refuses the setting unless it is absent or has the only value that we support."""
        self.require(self.get(key, value) == value, key, json.dumps(value))

    def unset(self, *keys: str) -> None:
        for key in keys:
            self.require(not self.get(key), key, "to be absent")

    def tokens(self, key: str) -> frozenset[int]:
        ids = self.get(key, [])
        ids = ids if isinstance(ids, list) else [ids]
        self.require(all(type(id) is int for id in ids), key, "a token id or a list of them")
        return frozenset(ids)

    def nested(self, key: str) -> "Fields":
        self.require(isinstance(self.get(key, {}), dict), key, "an object")
        return Fields(self._model, f"{self._name}: {key!r}", self.get(key, {}))


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 <= value <= 1e30
