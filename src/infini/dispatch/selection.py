"""`INFINI_OPS_OPS` and `INFINI_OPS_TORCH_OPS`: which operators and slots exist in this process."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from infini.core.errors import suggestion

MAX_FILE_BYTES = 1 << 20
ATEN_SLOT = 8
FIRST_LINKED_SLOT = 16
SLOTS = range(32)
LINKED_SLOTS = SLOTS[FIRST_LINKED_SLOT:]

Slots = frozenset[int] | None
"""The slots that an operator keeps. `None` keeps them all."""
_SELECTED_WITH = {"fused_linear": "linear"}
"""Users cannot name an operator's private variant, so it is selected along with that operator."""


class Selection:
    def __init__(self, operators: str = "", torch_operators: str = "") -> None:
        self._source = "INFINI_OPS_OPS"
        self._operators: dict[str, Slots] | None = None
        if operators.lower().endswith(".json"):
            self._source = f"INFINI_OPS_OPS: {operators}"
            self._operators = self._read_file(Path(os.path.expanduser(operators)))
        elif names := _split(operators):
            self._operators = dict.fromkeys(names)
        self._torch_operators = set(map(python_name, _split(torch_operators))) or None

    def has_operator(self, name: str) -> bool:
        return self._operators is None or name in self._operators

    def has_slot(self, name: str, slot: int) -> bool:
        if slot == ATEN_SLOT and self._torch_operators and name not in self._torch_operators:
            return False
        if self._operators is None:
            return True
        slots = self._operators.get(_SELECTED_WITH.get(name, name), frozenset())
        return slots is None or slot in slots

    def validate(
        self,
        known_names: Callable[[], Collection[str]],
        absence: Callable[[str, int | None], str | None],
    ) -> None:
        """Raises `ValueError` for a selected operator or slot that this installation lacks.

        `absence` returns `None` for a slot that is present, and otherwise a note for the message.
        """
        for name in sorted(self._torch_operators or ()):
            if name not in known_names():
                hint = suggestion(name, known_names())
                raise ValueError(f"INFINI_OPS_TORCH_OPS: there is no operator {name!r}{hint}")
        for name, slots in (self._operators or {}).items():
            if name not in known_names():
                raise self._error(f"there is no operator {name!r}{suggestion(name, known_names())}")
            if (note := absence(name, None)) is not None:
                raise self._error(f"{name!r} has no implementation on this machine{note}")
            for slot in sorted(slots or ()):
                if (note := absence(name, slot)) is not None:
                    raise self._error(f"{name!r} has no slot {slot} on this machine{note}")

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{self._source}: {message}")

    def _read_file(self, path: Path) -> dict[str, Slots]:
        import json

        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None
        if len(data) > MAX_FILE_BYTES:
            raise self._error(f"is larger than the limit of {MAX_FILE_BYTES} bytes")
        try:  # Given bytes, `json` detects the encoding and any byte-order mark.
            document = json.loads(data, object_pairs_hook=_without_repeats)
        except KeyError as error:
            raise self._error(f"the key {error} is repeated") from None
        except (ValueError, RecursionError) as error:
            raise self._error(f"is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise self._error("needs one object that maps operator names to selections")
        return {name: self._read_entry(name, entry) for name, entry in document.items()}

    def _read_entry(self, name: str, entry: object) -> Slots:
        if not name or name != name.strip():
            raise self._error(f"the name {name!r} is empty or has whitespace around it")
        if _names_headers(entry):
            return None
        if not isinstance(entry, dict):
            raise self._error(f'{name!r} needs an object like {{"implementations": "all"}}')
        for key in entry.keys() - {"implementations"}:
            hint = suggestion(key, ["implementations"])
            raise self._error(f"{name!r} has the unknown key {key!r}{hint}")
        if "implementations" not in entry:
            raise self._error(f"{name!r} lacks the key 'implementations'")
        slots = entry["implementations"]
        if slots == "all":
            return None
        is_list = isinstance(slots, list) and all(type(n) is int and n in SLOTS for n in slots)
        if not is_list or not slots or len(set(slots)) != len(slots):
            rule = '"all" or a list of distinct integers from 0 to 31'
            raise self._error(f"'implementations' of {name!r} needs {rule}, got {slots!r:.80}")
        return frozenset(slots)


def python_name(aten_name: str) -> str:
    return re.sub("^_", "internal_", aten_name.removesuffix("_"))


def _split(names: str) -> list[str]:
    return [name.strip() for name in re.split("[,;]", names) if name.strip()]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise KeyError(key)
        members[key] = value
    return members


def _names_headers(entry: object) -> bool:
    """Whether the entry lists C++ headers, as in the older format of the C++ InfiniOps.

    Headers mean nothing here, so such an entry keeps every slot.
    """

    def is_header(item: object) -> bool:
        if isinstance(item, dict) and item.keys() == {"path", "backend"}:
            item = item["path"]
        return isinstance(item, str) and item.endswith((".h", ".hpp", ".cuh"))

    items = entry if isinstance(entry, list) else [entry]
    return bool(items) and all(map(is_header, items))
