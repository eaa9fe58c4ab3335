"""Providers in Python that show which slot has run, for tests of the order of slots."""

import contextlib

import infini
from infini.backends.linked import providers
from infini.dispatch import registry


@contextlib.contextmanager
def restored():
    """Undoes what the block prefers and links."""
    providers.declared()
    before = dict(providers.PROVIDERS)
    try:
        yield
    finally:
        infini.prefer()
        providers.PROVIDERS.clear()
        providers.PROVIDERS.update(before)
        registry.forget_offers("")


def link_marker(operator, slot, **options):
    """The provider fills `out` with its slot's number."""

    @infini.link(operator, platform="cpu", slot=slot, **options)
    def mark(out):
        out[...] = slot
