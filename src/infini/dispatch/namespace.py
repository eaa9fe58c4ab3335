"""Fills `infini.ops` lazily, so that importing it loads no back end."""

from typing import Any, NoReturn

from infini.core import memory
from infini.core.contract import class_name
from infini.core.errors import suggestion
from infini.dispatch import surface
from infini.dispatch.registry import Registry
from infini.runtime.forking import delays_fork

_IMPORT_BYTES = 16 * memory.MIB
"""The free memory required to load an operator, which is twice what the CPU back end takes. It is
checked first because an import that fails halfway may not be repeatable."""


def _no_profiler(*arguments: object) -> NoReturn:
    raise RuntimeError("host range profiling is not compiled in; use `infini.profile`")


# The private profiling hooks of the C++ InfiniOps. They behave as in its builds without profiling.
_PROFILING_HOOKS = {
    "_host_range_profile_compiled": lambda: False,
    "_host_range_profile_start": _no_profiler,
    "_host_range_profile_stop": _no_profiler,
    "_host_range_profile_calibrate": _no_profiler,
}


class Namespace:
    def __init__(self, registry: Registry, members: dict[str, Any]) -> None:
        self._registry = registry
        self._members = members
        members.update(_PROFILING_HOOKS)

    @delays_fork
    def get(self, name: str) -> object:
        try:
            if not name.startswith("_"):
                memory.require(_IMPORT_BYTES, "to load the operator")
            return self._get(name)
        except memory.SYMPTOMS as error:
            memory.blame(name, error)

    def _get(self, name: str) -> object:
        if name == "__all__":
            return self._operator_names()
        operator = name
        if name[:1].isupper():
            operator = next(
                (n for n in self._registry.known_names() if class_name(n) == name), name
            )
        contract = None if name.startswith("_") else self._registry.find(operator)
        if contract is None:
            reason = "" if name.startswith("_") else self._why_absent(operator)
            raise AttributeError(f"module {surface.MODULE!r} has no attribute {name!r}{reason}")
        # `setdefault` lets threads that race here agree on one function and one class.
        function = self._members.setdefault(
            operator, surface.make_function(self._registry, contract)
        )
        prepared = surface.make_class(self._registry, contract, function)
        self._members.setdefault(contract.class_name, prepared)
        return self._members[name]

    @delays_fork
    def names(self) -> list[str]:
        dunders = [name for name in self._members if name.startswith("__")]
        return [*dunders, *_PROFILING_HOOKS, *self._operator_names()]

    def _operator_names(self) -> list[str]:
        return [name for op in self._registry.names() for name in (op, class_name(op))]

    def _why_absent(self, operator: str) -> str:
        known = self._registry.known_names()
        if operator not in known:
            return suggestion(operator, known)
        return ": it is not selected, or it needs a package that is not installed, such as torch"
