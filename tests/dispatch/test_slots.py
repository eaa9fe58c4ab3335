"""A search for a slot loads no more than it needs."""

import pytest

from infini.core.contract import CONTRACTS
from infini.core.platforms import CPU
from infini.dispatch.registry import Implementation, Registry
from infini.dispatch.selection import Selection


class Watched:
    """A back end that notes in `seen` when it is loaded, and when a slot is looked into."""

    def __init__(self, seen, name, *slots):
        self.seen, self.name, self.slots = seen, name, slots

    def first_slot(self, platform):
        return self.slots[0]

    def implementations(self, contract, platform):
        self.seen.append(self.name)
        return [
            Implementation(slot, self.name, None, lambda slot=slot: self.seen.append(slot))
            for slot in self.slots
        ]


def watched(selection=""):
    seen = []
    rows = [("linked", 16, 20), ("triton", 0, 10), ("torch", 1, 8)]
    return Registry(lambda: [Watched(seen, *row) for row in rows], Selection(selection)), seen


@pytest.mark.parametrize(
    ("slot", "name", "looked_into"),
    [
        (0, "triton", ["triton", 0]),
        (8, "torch", ["torch", 8]),
        (10, "triton", ["torch", "triton", 10]),
        (20, "linked", ["linked", 20]),
        (21, None, ["linked"]),
        (-1, None, []),
        (2**40, None, []),
    ],
)
def test_a_named_slot(slot, name, looked_into):
    registry, seen = watched()
    found = registry.in_slot(CONTRACTS["add"], CPU, slot)
    assert (found and found.name, seen) == (name, looked_into)


def test_back_ends_with_no_selected_slot_are_passed_over(tmp_path):
    (path := tmp_path / "ops.json").write_text('{"add": {"implementations": [20]}}')
    registry, seen = watched(str(path))
    assert registry.slots(CONTRACTS["add"], CPU) == [20]
    assert seen == ["linked", 20]
