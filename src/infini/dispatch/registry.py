"""Which operators exist, and which slots implement them on which platform."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

from infini.core import platforms
from infini.core.contract import CONTRACTS, Contract
from infini.core.platforms import Platform
from infini.dispatch import preference
from infini.dispatch.call import Call
from infini.dispatch.selection import FIRST_LINKED_SLOT, SLOTS, Selection
from infini.runtime.plan import Work


class Implementation(NamedTuple):
    slot: int
    name: str
    plan: Callable[[Call], Work]
    """Plans a call, or raises `Declined` if this implementation cannot serve it."""
    why_inactive: Callable[[], str | None] = lambda: None
    """Returns why the slot is unavailable, or `None` if it is available. Finding out can be slow,
    so this is called only when a search reaches the slot and the slot is selected."""


class Backend(Protocol):
    """The interface of a package under `infini.backends`. Importing one must be cheap."""

    def first_slot(self, platform: Platform) -> int | None:
        """Returns the lowest slot that the back end may fill on `platform`, loading nothing.

        The back end's other slots lie on the same side of `FIRST_LINKED_SLOT`.
        """

    def implementations(self, contract: Contract, platform: Platform) -> Iterable[Implementation]:
        """Returns the back end's implementations of the operator. If there are none and the
        contract has a `target`, the registry uses the target's."""


@runtime_checkable
class Deriver(Protocol):
    """A back end that also defines operators of its own."""

    def derived_names(self) -> Collection[str]:
        """Returns the names of the operators that the back end may add to the declared ones."""

    def derive(self, name: str) -> Contract | None:
        """Returns a derived operator's contract, or `None` if this installation lacks it."""


def import_modules(package: str) -> list[Any]:
    """Imports and returns every module of a package, so that no list of them has to be kept."""
    path = importlib.import_module(package).__path__
    return [importlib.import_module(f"{package}.{m.name}") for m in pkgutil.iter_modules(path)]


class _Offers:
    """A cache of the implementations that each back end has offered."""

    def __init__(self) -> None:
        self.by_place: dict[tuple[Backend, str, str], list[Implementation]] = {}
        self.include_linked = False
        """Whether a search has reached the linked slots, so that a plan may depend on them."""


_offers = _Offers()


def forget_offers(operator: str) -> None:
    """Clears the cached offers after the operator has gained an implementation.

    Plans that might now choose the new implementation expire.
    """
    global _offers
    fresh = _Offers()
    old, _offers = _offers, fresh
    preference.note_provider(operator, outdates_plans=old.include_linked)


class Registry:
    def __init__(self, load_backends: Callable[[], list[Backend]], selection: Selection) -> None:
        self._load_backends = load_backends
        self._selection = selection
        self._derived: dict[str, Contract | None] = {}

    @functools.cached_property
    def _backends(self) -> list[Backend]:
        return self._load_backends()

    @functools.cached_property
    def _derivers(self) -> list[Deriver]:
        return [backend for backend in self._backends if isinstance(backend, Deriver)]

    @functools.cache  # noqa: B019 - A registry lives as long as the process.
    def _backends_on(self, platform: Platform) -> dict[Backend, range]:
        """Maps each back end to the slots that it may fill, lowest first."""
        reach = {
            backend: range(first, FIRST_LINKED_SLOT if first < FIRST_LINKED_SLOT else SLOTS.stop)
            for backend in self._backends
            if (first := backend.first_slot(platform)) is not None
        }
        return dict(sorted(reach.items(), key=lambda item: item[1].start))

    def known_names(self) -> set[str]:
        """Returns every operator's name, including those that this installation lacks."""
        return set(CONTRACTS).union(*(backend.derived_names() for backend in self._derivers))

    def contract(self, name: str) -> Contract | None:
        """Returns the operator's contract, whether or not the operator is selected."""
        if name in CONTRACTS:
            return CONTRACTS[name]
        if name not in self._derived:
            owners = [backend for backend in self._derivers if name in backend.derived_names()]
            if not owners:
                return None
            self._derived[name] = owners[0].derive(name)
        return self._derived[name]

    def find(self, name: str) -> Contract | None:
        """Returns the operator's contract if a platform here has a selected slot for it."""
        contract = self.contract(name) if self._selection.has_operator(name) else None
        if contract is None:
            return None
        for platform in platforms.each_present():
            if next(self.implementations(contract, platform), None):
                return contract
        return None

    def names(self) -> list[str]:
        return sorted(name for name in self.known_names() if self.find(name))

    def implementations(self, contract: Contract, platform: Platform) -> Iterator[Implementation]:
        """Yields the selected, active slots, lowest first. Back ends are loaded only as needed."""
        for backend, reach in self._backends_on(platform).items():
            if any(self.selects(contract.name, slot) for slot in reach):
                for offered in self._offered(backend, contract, platform):
                    if self.selects(contract.name, offered.slot) and offered.why_inactive() is None:
                        yield offered

    def in_order(self, contract: Contract, platform: Platform) -> Iterator[Implementation]:
        """Yields the selected, active slots in the order to try them, the preferred ones first."""
        preferred = preference.in_force().of(contract)
        for slot in preferred:
            if found := self.in_slot(contract, platform, slot):
                yield found
        for found in self.implementations(contract, platform):
            if found.slot not in preferred:
                yield found

    def in_slot(self, contract: Contract, platform: Platform, slot: int) -> Implementation | None:
        """Returns the slot's implementation if it is selected and active, probing no other slot."""
        if not self.selects(contract.name, slot):
            return None
        found = self._declared_in(contract, platform, slot)
        return found if found and found.why_inactive() is None else None

    def selects(self, name: str, slot: int) -> bool:
        return self._selection.has_slot(name, slot)

    def slots(self, contract: Contract, platform: Platform) -> list[int]:
        return sorted(found.slot for found in self.implementations(contract, platform))

    def declared_slots(self, contract: Contract, platform: Platform) -> list[int]:
        """Returns the operator's slots, even those that are not selected or lack their library."""
        return sorted(declared.slot for declared in self._declared(contract, platform))

    def inactive_note(self, contract: Contract, platform: Platform, slot: int | None) -> str:
        """Returns text for an error message that says why `slot` is inactive.

        If `slot` is `None`, the text covers every selected slot that is inactive.
        """
        return "".join(
            f"; slot {declared.slot} ({declared.name}) is inactive: {reason}"
            for declared in self._declared(contract, platform)
            if slot in (None, declared.slot) and self.selects(contract.name, declared.slot)
            if (reason := declared.why_inactive())
        )

    def _declared(self, contract: Contract, platform: Platform) -> Iterator[Implementation]:
        for backend in self._backends_on(platform):
            yield from self._offered(backend, contract, platform)

    def _declared_in(
        self, contract: Contract, platform: Platform, slot: int
    ) -> Implementation | None:
        # The search runs downwards, since the slot nearly always belongs to the back end whose
        # first slot is nearest below it.
        for backend, reach in reversed(self._backends_on(platform).items()):
            if slot in reach:
                for offered in self._offered(backend, contract, platform):
                    if offered.slot == slot:
                        return offered
        return None

    def _offered(
        self, backend: Backend, contract: Contract, platform: Platform
    ) -> list[Implementation]:
        key, offers = (backend, contract.key, platform.name), _offers
        offered = offers.by_place.get(key)
        if offered is None:
            offered = sorted(backend.implementations(contract, platform), key=lambda i: i.slot)
            if not offered and contract.target is not None:
                # An implementation that the target offers under several slot numbers is inherited
                # under only one of them.
                inherited = self._offered(backend, contract.target, platform)
                distinct = {(i.name, i.why_inactive): i for i in inherited}
                offered = [_adapted(implementation) for implementation in distinct.values()]
            if self._backends_on(platform)[backend].start >= FIRST_LINKED_SLOT:
                offers.include_linked = True
            offers.by_place[key] = offered
        # Search again if providers were declared meanwhile, by this search or by another thread.
        return offered if offers is _offers else self._offered(backend, contract, platform)

    def validate_selection(self) -> None:
        def absence(name: str, slot: int | None) -> str | None:
            contract = self.contract(name)
            if contract is None:
                return ""
            for platform in platforms.each_present():
                if slot is None:
                    if any(d.why_inactive() is None for d in self._declared(contract, platform)):
                        return None
                elif self.in_slot(contract, platform, slot):
                    return None
            return "".join(self.inactive_note(contract, row, slot) for row in platforms.present())

        self._selection.validate(self.known_names, absence)


def _adapted(implementation: Implementation) -> Implementation:
    return implementation._replace(plan=lambda call: implementation.plan(call.redirected()))
