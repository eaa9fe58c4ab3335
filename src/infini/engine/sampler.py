"""Choosing each sequence's next token, with its own settings."""

import math
import numbers
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from infini import ops
from infini.contracts.sampling import SETTING_RANGES
from infini.core.errors import suggestion
from infini.models.weights import Array


class Sampling(NamedTuple):
    """The settings of `ops.sample_tokens`, in its order. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0


_RANGES = SETTING_RANGES | {"seed": (0, 2**64 - 1)}
_PENALTIES = slice(4, 7)
_NO_PENALTIES = Sampling()[_PENALTIES]


def checked(**settings: object) -> Sampling:
    """Returns a user's settings, as Python's numbers. A seed that is `None` or absent is drawn."""
    if settings.get("seed") is None:
        settings["seed"] = int.from_bytes(os.urandom(8), "little")
    return Sampling(**{name: checked_value(name, value) for name, value in settings.items()})


def checked_value(name: str, value: Any) -> Any:
    if name not in Sampling._fields:
        raise TypeError(f"`{name}` is not a setting{suggestion(name, Sampling._fields)}")
    is_int = isinstance(Sampling._field_defaults[name], int)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if is_int else numbers.Real
    ):
        raise TypeError(f"`{name}` needs {'an int' if is_int else 'a number'}, got {shown(value)}")
    low, high = _RANGES[name]
    number: Any = value
    if not low <= number <= high:
        raise ValueError(f"`{name}` needs to be from {low} to {high}, got {shown(value)}")
    return int(number) if is_int else float(number)


def shown(value: object) -> str:
    """Python refuses to print an int of thousands of digits."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return repr(value)[:80]


class Row(Protocol):
    @property
    def sampling(self) -> Sampling: ...
    @property
    def tokens(self) -> Sequence[int]:
        """All ids so far, the prompt's included. Their number is the position of the draw."""

    @property
    def prompt_length(self) -> int: ...


class Draw(NamedTuple):
    """A plain `Row`."""

    sampling: Sampling
    tokens: list[int]
    prompt_length: int


class Sampler:
    _RECORD = struct.Struct("=dqdddddQqqq")
    """A `Sampling`, the position, and where the row's history starts and how long its prompt is."""

    def __init__(self, vocabulary: int, max_rows: int) -> None:
        self.vocabulary, self.max_rows = vocabulary, max_rows
        self._table = np.zeros((max_rows + 1, self._RECORD.size // 8), np.int64)
        self._chosen = np.empty(max_rows, np.int32)
        self._token_ids = np.empty(1 << 22, np.int32)  # Only the pages in use take memory.
        self._arguments: dict[int, tuple[Any, ...]] = {}

    def choose(self, logits: Array, rows: Sequence[Row]) -> list[int]:
        """Returns the next token of each row, from `logits`, float32 `[rows, vocabulary]`.

        A NaN, an `inf` or a row of only `-inf` raises `ValueError`.
        """
        count = len(rows)
        if count > self.max_rows or logits.shape != (count, self.vocabulary):
            raise ValueError(
                f"`logits` needs shape ({count}, {self.vocabulary}), with at most "
                f"{self.max_rows} rows, got {logits.shape}"
            )
        pack, table, size, end = self._RECORD.pack_into, self._table.data, self._RECORD.size, 0
        for number, row in enumerate(rows):
            sampling, tokens, start, prompt_length = row.sampling, row.tokens, end, 0
            if sampling[_PENALTIES] != _NO_PENALTIES:
                end, prompt_length = self._append(tokens, start), row.prompt_length
            pack(table, number * size, *sampling, len(tokens), start, prompt_length)
        self._table[count, -2] = end

        arguments = self._arguments.get(count) or self._make_arguments(count)
        ops.sample_tokens(logits, *arguments)
        chosen: list[int] = arguments[-1].tolist()
        for number, token in enumerate(chosen):
            if logits.item(number, token) == math.inf:
                raise ValueError(f"`logits` needs to hold no inf, got one at [{number}, {token}]")
        return chosen

    def compile(self, rows: int) -> None:
        logits = np.zeros((rows, self.vocabulary), np.float32)
        self.choose(logits, [Draw(Sampling(), [0], 1)] * rows)

    def _append(self, tokens: Sequence[int], start: int) -> int:
        """Copies a history to `start`, and returns its end."""
        end = start + len(tokens)
        if end > len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * end)
            self._arguments.clear()
        struct.pack_into(f"{len(tokens)}i", self._token_ids.data, 4 * start, *tokens)
        return end

    def _make_arguments(self, count: int) -> tuple[Any, ...]:
        """Every setting is always passed, so that one kernel serves all steps."""
        *settings, _, prompt_lens = (
            column.view(np.float64) if code == "d" else column
            for column, code in zip(self._table[:count].T, self._RECORD.format[1:], strict=True)
        )
        histories = self._token_ids, self._table[: count + 1, -2], prompt_lens
        self._arguments[count] = (*settings, *histories, True, self._chosen[:count])
        return self._arguments[count]
