"""Whatever `public_surface.txt` lists has to keep working."""

import types

import pytest

import infini
from scripts import public_surface


@pytest.fixture(scope="module")
def lines():
    return public_surface.lines()


def test_nothing_is_removed_or_changed(lines):
    assert not sorted(public_surface.broken(lines))


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("a=0, *, b=2, c=1, d=None", True),
        ("a, *, b, c=1, d", False),
        ("a, d=0, *, b, c=1", False),
        ("a, *, b, c=2", False),
        ("a, *, b, c", False),
        ("*, a, b, c=1", False),
        ("a, *, b", False),
    ],
)
def test_a_function_may_only_gain_defaults_and_keywords(now, holds, monkeypatch):
    monkeypatch.setattr(public_surface, "recorded", lambda: {"infini.f(a, *, b, c=1)"})
    assert holds == (not public_surface.broken({f"infini.f({now})"}))


def test_nothing_is_added_by_accident(lines):
    added = sorted(lines - public_surface.recorded())
    assert not added, "if these are meant to be public for good, run `make generate`"


def test_the_package_holds_only_its_exports_and_subpackages():
    for name, value in vars(infini).items():
        is_subpackage = isinstance(value, types.ModuleType) and value.__name__ == f"infini.{name}"
        assert name.startswith("_") or name in infini.__all__ or is_subpackage
