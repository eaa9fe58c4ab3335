"""Slots 16 and up, which call other libraries' functions in C, C++ or Python.

Each stage is put off until it is needed. A provider is declared when a search for a slot reaches
the linked ones, resolved to a file when it is selected, and compiled when it is first called.
docs/linking.md is the guide.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from infini.core.contract import Contract
from infini.core.platforms import Platform
from infini.dispatch.call import Call
from infini.dispatch.registry import Implementation
from infini.dispatch.selection import LINKED_SLOTS
from infini.runtime.plan import Work

if TYPE_CHECKING:
    from infini.backends.linked.providers import Provider


def first_slot(platform: Platform) -> int | None:
    return LINKED_SLOTS.start


def implementations(contract: Contract, platform: Platform) -> Iterator[Implementation]:
    from infini.backends.linked import providers

    for provider in providers.declared(platform.name):
        if provider.operator == contract.name:
            plan = functools.partial(_plan, provider)
            why_inactive = functools.partial(_why_inactive, provider)
            yield Implementation(provider.slot, provider.name, plan, why_inactive)


def _why_inactive(provider: Provider) -> str | None:
    from infini.backends.linked import resolution

    return resolution.resolve(provider).reason


def _plan(provider: Provider, call: Call) -> Work:
    from infini.backends.linked import calls

    return calls.plan(provider, call)
