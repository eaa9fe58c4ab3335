"""Slots 16 and up: other people's functions, in C, C++ or Python. docs/linking.md is the guide.

Each stage happens only when the one before is not enough: providers are declared when a search for
a slot gets this far, resolved when they are selected, and compiled when they are called.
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
