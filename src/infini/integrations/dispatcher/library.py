"""Registers an operator's overloads with torch, each with its kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._subclasses.functional_tensor import FunctionalTensorMode

from infini import ops
from infini.backends import REGISTRY
from infini.core import platforms
from infini.core.contract import Contract
from infini.dispatch import surface, torch_bridge
from infini.integrations.dispatcher import NAME, TWINS, functionalization, gradients, schemas
from infini.integrations.dispatcher.binding import Binding
from infini.integrations.dispatcher.schemas import Overload
from infini.integrations.dispatcher.views import Geometry

_FORWARD = torch.library.Library(NAME, "FRAGMENT")  # type: ignore[no-untyped-call]
_BACKWARD = torch.library.Library(f"{NAME}_backward", "FRAGMENT")  # type: ignore[no-untyped-call]
_TWINS = torch.library.Library(TWINS, "FRAGMENT")  # type: ignore[no-untyped-call]
_LOCK = threading.RLock()
_registered: set[str] = set()


def register(name: str) -> None:
    with _LOCK:
        if name not in _registered and (contract := _contract_of(name)):
            _registered.add(name)
            # The name is marked first, because registering an overload makes torch look it up
            # through the namespace, which calls this function again.
            for overload in schemas.overloads(contract):
                _Kernels(overload).register()


def _contract_of(key: str) -> Contract | None:
    return surface.contract_of(surface.USERS_FUNCTIONS.get(key)) or REGISTRY.contract(key)


def operator_of(overload: Overload, library: torch.library.Library = _FORWARD) -> Any:
    register(overload.contract.key)
    packet = getattr(getattr(torch.ops, library.ns), overload.contract.key)
    return getattr(packet, overload.name or "default")


class _Kernels:
    def __init__(self, overload: Overload) -> None:
        self._overload = overload
        key = overload.contract.key
        self._function = (surface.USERS_FUNCTIONS.get(key) or getattr(ops, key))._run_directly
        self._names = [parameter.name for parameter in overload.parameters]
        self._defaults = [parameter.default for parameter in overload.parameters]
        self._returned = overload.returned
        self._written = overload.written
        self._unsigned = overload.unsigned
        self._read_only_patterns: set[tuple[bool, ...]] = set()

    def register(self) -> None:
        overload = self._overload
        tags = [torch.Tag.pt2_compliant_tag]
        names = (overload.contract.target or overload.contract).parameter_names
        if "seed" in names or "dropout_p" in names:
            tags.append(torch.Tag.nondeterministic_seeded)
        self._define(_FORWARD, overload.schema(), tags, self._run, self._fake)
        _FORWARD.impl(overload.full_name, self._autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
        # Mark random draws as having a side effect, or a compiler would merge two equal ones.
        if "seed" in names and self._returned:
            effects._register_effectful_op(self._operator, effects._EffectType.ORDERED)
        if self._returned:
            schema = overload.backward_schema()
            self._define(_BACKWARD, schema, tags[:1], self._backward, self._fake_backward)
        if self._written:
            self._register_twin(tags)

    def _register_twin(self, tags: list[torch.Tag]) -> None:
        """Registers the overload's twin, which takes written tensors as views of `bases`. The
        twin's kernel calls the overload itself, which handles devices and gradients."""
        library: Any = _TWINS
        name = self._overload.full_name
        library.define(self._overload.twin_schema(), tags=[*tags, torch.Tag.needs_exact_strides])
        library.impl(name, self._run_twin, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{library.ns}::{name}", self._fake_twin, lib=library)
        torch.library.register_torch_dispatch(
            self._operator, FunctionalTensorMode, self._functionalize, lib=_FORWARD
        )

    def _define(
        self,
        library: Any,
        schema: str,
        tags: list[torch.Tag],
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> None:
        name = self._overload.full_name
        library.define(schema, tags=tags)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, functools.partial(_on_private_device, kernel), "PrivateUse1")
        torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)

    @functools.cached_property
    def _operator(self) -> Any:
        return operator_of(self._overload)

    def _with_defaults(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Returns the arguments by name, with the trailing defaults that the dispatcher drops."""
        values = (*arguments, *self._defaults[len(arguments) :])
        return dict(zip(self._names, values, strict=True))

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        named = self._with_defaults(arguments)
        for name in self._unsigned:
            if type(named[name]) is int:
                named[name] %= 2**64
        return named

    def _bind(self, named: dict[str, Any]) -> Binding:
        binding = Binding(self._overload.contract, (), self._overload.folded(named))
        for tensor in binding.call.written:
            if tensor.name not in self._written:
                rule = (
                    f"is changed by this call, which the overload `{self._overload.name}` forbids"
                )
                raise ValueError(f"{binding.call.name}: `{tensor.name}` {rule}")
        return binding

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        named = self._named(arguments)
        if self._overload.is_read_only:
            # Whether a call writes to its `inout` tensors depends on which arguments are present,
            # so each such pattern is checked once.
            pattern = tuple(value is None or value is False for value in named.values())
            if pattern not in self._read_only_patterns:
                self._bind(named)
                self._read_only_patterns.add(pattern)
        results = self._function(**self._overload.folded(named), **keywords)
        if len(self._returned) < 2:
            return results
        made = iter(results if isinstance(results, tuple) else [results])
        outputs = [next(made, None) if named.get(name) is None else None for name in self._returned]
        return tuple(arguments[0].new_empty(0) if out is None else out for out in outputs)

    def _fake(self, *arguments: Any, **keywords: Any) -> Any:
        return _packed(self._bind(self._named(arguments)).allocate(self._returned))

    def _autograd(self, keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        named = self._named(arguments)

        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                below = keyset & torch._C._after_autograd_keyset
                results = self._operator.redispatch(below, *arguments, **keywords)
            # Bump the version counters here too, since the launcher does not see fake tensors or
            # tensor subclasses.
            if self._written:
                written = [named[name] for name in self._written if named[name] is not None]
                torch.autograd.graph.increment_version(written)
            return results

        if not self._returned or not gradients.are_needed(arguments):
            return run()
        if gradients.need_formula(named):
            return _packed(gradients.run_formula(self._overload, named))
        return gradients.record(run, operator_of(self._overload, _BACKWARD), self._overload, named)

    def _functionalize(
        self, mode: Any, operator: Any, types: object, arguments: Any, keywords: Any
    ) -> Any:
        twin, named = operator_of(self._overload, _TWINS), self._with_defaults(arguments)
        return functionalization.call(mode, self._overload, operator, twin, named, keywords)

    def _with_views(
        self, arguments: tuple[Any, ...], make: Callable[[Geometry, torch.dtype], torch.Tensor]
    ) -> tuple[Any, ...]:
        """The overload's arguments, from those that follow the bases in a call of its twin."""
        named = self._with_defaults(arguments[len(self._written) :])
        for name, dtype in zip(self._written, arguments, strict=False):
            if named[name] is not None:
                try:
                    named[name] = make(Geometry.from_list(named[name]), dtype)
                except ValueError as error:
                    raise ValueError(f"{self._overload.contract.name}: `{name}` {error}") from None
        return tuple(named.values())

    def _run_twin(self, bases: list[torch.Tensor], *arguments: Any, **keywords: Any) -> Any:
        plain = list(map(torch_bridge.in_plain_memory, bases))
        values = self._with_views(arguments, lambda view, dtype: view.view(plain, dtype))
        results = self._operator(*values, **keywords)
        for base, written in zip(bases, plain, strict=True):
            if written is not base:
                base.copy_(written)
        torch.autograd.graph.increment_version(bases)
        return results

    def _fake_twin(self, bases: list[torch.Tensor], *arguments: Any, **keywords: Any) -> Any:
        def make(view: Geometry, dtype: torch.dtype) -> torch.Tensor:
            return bases[view.base].new_empty_strided(view.shape, view.strides, dtype=dtype)

        return self._fake(*self._with_views(arguments, make))

    def _backward(self, incoming: list[torch.Tensor], wanted: list[bool], *arguments: Any) -> Any:
        return gradients.compute_in_kernel(self._overload, self._named(arguments), incoming, wanted)

    def _fake_backward(self, incoming: object, wanted: list[bool], *arguments: Any) -> Any:
        tensors = zip(gradients.tensors_in(arguments), wanted, strict=True)
        return [tensor.new_empty(tensor.shape) for tensor, is_wanted in tensors if is_wanted]


def _packed(outputs: list[torch.Tensor]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def _on_private_device(kernel: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Runs the kernel for PrivateUse1: directly for a vendor's device, and on CPU aliases for the
    `infini` device."""
    if torch._C._get_privateuse1_backend_name() != platforms.OWN_DEVICE:
        return kernel(*arguments, **keywords)
    from infini.integrations.device import memory

    return memory.on_device(kernel(*memory.on_host(arguments), **keywords))
