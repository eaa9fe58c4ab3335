"""Python's side of libinfiniops: plans its calls, runs other slots, and words its errors."""

from typing import Any

from infini import ops
from infini.backends import REGISTRY
from infini.core import platforms, signatures
from infini.core.contract import Contract
from infini.core.errors import InvalidArgument
from infini.cpp import requests
from infini.cpp.requests import Command, Request
from infini.formats.packed import PackedWeight
from infini.runtime import _launcher, readers, threads
from infini.runtime.forking import delays_fork


@delays_fork
def answer(data: bytes) -> bytes:
    request = Request(data)
    try:
        return requests.success(*_HANDLERS[request.command](request))
    except Exception as error:
        return requests.failure(request.name, error)


def plan(request: Request) -> tuple[int, int]:
    """Returns the addresses of the operator's cache and of a new reference to the plan."""
    try:
        function = getattr(ops, request.name)
    except AttributeError as error:
        raise NotImplementedError(str(error)) from None
    contract = REGISTRY.contract(request.name)
    if contract is None:
        raise NotImplementedError("this is not the name of an operator's function")
    threads.get_num_threads()  # This configures the runtime.
    return _launcher.share_plan(function, request.values, request.keywords) or _refuse_omission(
        contract, request
    )


def _refuse_omission(contract: Contract, request: Request) -> Any:
    """Refuses a call that leaves out an output, which only a Python caller could receive."""
    described = [readers.describe(value, 0) for value in request.values]
    try:
        signatures.match(contract.matching_order, described, request.keywords, False)
    except InvalidArgument as refusal:
        raise refusal.for_operator(contract.name) from None
    raise TypeError("a call from C needs to pass every output")


def _run(request: Request) -> tuple[()]:
    function, _ = _launcher.plan_functions(request.plan)
    function(tuple(request.operands))
    return ()


def _explain(request: Request) -> tuple[()]:
    _, on_fault = _launcher.plan_functions(request.plan)
    on_fault(tuple(request.operands), request.fault)
    raise SystemError("a kernel failed for no known reason")


def _slots(request: Request) -> tuple[int]:
    if request.name not in REGISTRY.known_names():
        raise NotImplementedError("this is not the name of an operator's function")
    device: Any = request.values[0]
    platform = platforms.find(requests.DEVICE_NAMES.get(device, ""))
    contract = platform and REGISTRY.contract(request.name)
    slots = REGISTRY.slots(contract, platform) if contract and platform else []
    return (sum(1 << slot for slot in slots),)


def _quantize(request: Request) -> tuple[int, ...]:
    from infini import quantization

    given: tuple[Any, ...] = request.values
    weight, format, *data = given[: len(given) - len(request.keywords)]
    if not data:
        return quantization.data_shape(weight, format)
    quantization.quantize_into(weight, PackedWeight(data[0], None, format, *weight.shape))
    return ()


_HANDLERS: dict[int, Any] = {
    Command.PLAN: plan,
    Command.RUN: _run,
    Command.EXPLAIN: _explain,
    Command.SLOTS: _slots,
    Command.QUANTIZE: _quantize,
}
