"""Providers in Python that show which slot has run, for tests of the order of slots."""

import contextlib

import infini
from tests.support.operators import providers_restored


@contextlib.contextmanager
def restored():
    """Undoes what the block prefers and links."""
    with providers_restored():
        try:
            yield
        finally:
            infini.prefer()


def link_marker(operator, slot, **options):
    """The provider fills `out` with its slot's number."""

    @infini.link(operator, platform="cpu", slot=slot, **options)
    def mark(out):
        out[...] = slot
