"""Whatever `public_surface.txt` lists has to keep working."""

import types

import pytest

import infini
from scripts import public_surface


@pytest.fixture(scope="module")
def lines():
    return public_surface.lines()


def test_nothing_is_removed_or_changed(lines):
    assert not sorted(public_surface.recorded() - lines)


def test_nothing_is_added_by_accident(lines):
    added = sorted(lines - public_surface.recorded())
    assert not added, "if these are meant to be public for good, run `make generate`"


def test_the_package_holds_only_its_exports_and_subpackages():
    for name, value in vars(infini).items():
        is_subpackage = isinstance(value, types.ModuleType) and value.__name__ == f"infini.{name}"
        assert name.startswith("_") or name in infini.__all__ or is_subpackage
