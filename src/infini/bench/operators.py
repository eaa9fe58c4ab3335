"""Times a workload: each slot, the PyTorch formula eager and compiled, and the limit."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from infini import conformance, ops
from infini.bench import limits, timing
from infini.bench.slots import Entrants, SlotTime
from infini.bench.timing import Call
from infini.conformance import Arguments
from infini.core.contract import Contract, named_parameters
from infini.core.dtypes import DType
from infini.core.errors import is_installed
from infini.core.signatures import Signature
from infini.dispatch import preference
from infini.dispatch.call import Call as BoundCall
from infini.dispatch.registry import Implementation, import_modules
from infini.formats.packed import PackedWeight
from infini.formats.table import FORMATS
from infini.quantization import dequantize
from infini.samples.generators import InputGenerator
from infini.samples.registry import Workload

_MOST_COPIES = 1024


class Result(NamedTuple):
    operator: str
    workload: str
    dtype: str
    seconds: float
    """The time of one call in `slot`. `speedup` and `share_of_limit` also refer to that slot."""
    peer_seconds: dict[str, float]
    speedup: float | None
    """The fastest peer's time divided by `seconds`, or `None` if there is no peer."""
    moved_bytes: int
    flops: int
    bound: str
    """The limiting resource, `arithmetic` or `memory`: whichever needs longer at its peak rate."""
    share_of_limit: float
    slot: int
    """The lowest-numbered slot that ran."""
    slots: list[SlotTime]
    host_seconds: float | None = None
    """What a call of `slot` on an accelerator takes to return, which `seconds` leaves out."""

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"slots": [time._asdict() for time in self.slots]}


@preference.suspended()
def measure(
    contract: Contract,
    workload: Workload,
    dtype: DType,
    slots: Sequence[Implementation],
    rounds: int,
    compile: bool,
) -> Result:
    arguments = conformance.with_outputs(
        contract, workload.make_arguments(), InputGenerator(dtype, "")
    )
    read, written = traffic(contract, arguments)
    moved = workload.moved_bytes or read + written
    cold_bytes = sum(arguments[name].nbytes for name in workload.cold)
    copies = min(-(-limits.beyond_cache_bytes() // cold_bytes), _MOST_COPIES) if cold_bytes else 1
    place = _as_torch if is_installed("torch") else np.copy
    sets = _rotation(conformance.map_tensors(place, arguments), workload.cold, copies)
    sets = [each | workload.views(each) for each in sets]

    function = getattr(ops, contract.name)
    call = conformance.bound(contract, arguments)
    layouts = [FORMATS[x.format].layout for x in arguments.values() if isinstance(x, PackedWeight)]
    operand = layouts[0] if layouts else call.tensors[0].dtype
    calls = [_by_position(function, call.signature, each) for each in sets]
    entrants = Entrants(slots, lambda slot: calls[0](implementation_index=slot))

    def calls_of(slot: int) -> list[Call]:
        """Returns the calls that run one slot. Slot 0 has accepted the workload, so its calls omit
        `implementation_index`, whose cost would show in a tiny call."""
        keywords = {"implementation_index": slot} if slot else {}
        return [functools.partial(each, **keywords) for each in calls]

    narrow = dtype if workload.flops and dtype.size < 4 else None
    peers = peers_of(contract, sets, compile, narrow) if is_installed("torch") else {}
    is_mostly_read = bool(workload.cold) or written < read / 8
    probes = {"memory": (limits.reads if is_mostly_read else limits.copies)(moved, copies)}
    if workload.flops:
        probes["arithmetic"] = limits.multiplies(operand)
    rivals = {**entrants.rivals(calls_of), **peers, **probes}
    found = timing.run_rounds(rivals, rounds, entrants.guests)
    seconds = found.medians()

    if workload.flops:
        seconds["arithmetic"] *= workload.flops / limits.flops_of_multiplies(operand)
    peer_seconds, bounds = ({name: seconds[name] for name in group} for group in (peers, probes))
    return result(contract, workload, dtype, moved, entrants.times(found), peer_seconds, bounds)


def result(
    contract: Contract,
    workload: Workload,
    dtype: DType,
    moved: int,
    slots: list[SlotTime],
    peer_seconds: dict[str, float],
    limit_seconds: dict[str, float],
) -> Result:
    bound = max(limit_seconds, key=limit_seconds.__getitem__)
    slot, ours = next((time.slot, time.seconds) for time in slots if time.seconds)
    return Result(
        operator=contract.name,
        workload=workload.label,
        dtype=dtype.name,
        seconds=ours,
        peer_seconds=peer_seconds,
        speedup=min(peer_seconds.values()) / ours if peer_seconds else None,
        moved_bytes=moved,
        flops=workload.flops,
        bound=bound,
        share_of_limit=limit_seconds[bound] / ours,
        slot=slot,
        slots=slots,
    )


def traffic(contract: Contract, arguments: Arguments) -> tuple[int, int]:
    tensors = conformance.bound(contract, arguments).tensors
    read = sum(t.size * t.dtype.size for t in tensors if t.argument.is_read)
    return read, sum(t.size * t.dtype.size for t in tensors if t.argument.is_written)


def _as_torch(array: Any) -> Any:
    """Copies the array into memory that torch allocates, as it does for a user's tensors."""
    return conformance.to_torch(array).clone()


def _rotation(arguments: Arguments, cold: tuple[str, ...], copies: int) -> list[Arguments]:
    def copied(tensor: Any) -> Any:
        if isinstance(tensor, PackedWeight):
            return tensor._replace(data=copied(tensor.data))
        return tensor.copy("K") if isinstance(tensor, np.ndarray) else tensor.clone()

    others = [{name: copied(arguments[name]) for name in cold} for _ in range(copies - 1)]
    return [arguments, *({**arguments, **other} for other in others)]


def _by_position(
    function: Callable[..., object], signature: Signature, arguments: Arguments
) -> Callable[..., object]:
    return functools.partial(function, *[arguments.get(p.name, p.default) for p in signature])


def peers_of(
    contract: Contract, sets: list[Arguments], compile: bool, widened: DType | None = None
) -> dict[str, list[Call]]:
    import torch

    from infini.backends.aten.formulas import FORMULAS

    import_modules("infini.backends.aten")
    formula = FORMULAS.get(_with_formula(conformance.bound(contract, sets[0])).contract.name)
    if formula is None:  # ATen's own operators have their peer in slot 8.
        return {}
    names = named_parameters(formula.function) or ()
    inputs = [_formula_inputs(contract, names, arguments) for arguments in sets]
    if isinstance(sets[0].get("weight"), PackedWeight):
        inputs = _dequantized(inputs, sets, names.index("weight"))
    peers = {"eager": _calls(formula.function, inputs)}
    if widened:
        # Without 16-bit arithmetic in hardware, torch is often quicker on float32 copies.
        narrow = getattr(torch, widened.name)
        widen = functools.cache(lambda tensor: tensor.float())
        wide = [
            [widen(x) if getattr(x, "dtype", None) == narrow else x for x in values]
            for values in inputs
        ]
        peers["float32"] = _calls(formula.function, wide)
    if compile:
        try:
            peers["compiled"] = _compiled(formula.function, inputs)
        except Exception as error:  # The usual cause is a missing C++ compiler.
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"torch.compile failed on {contract.name}: {reason}", stacklevel=1)
    return peers


def _dequantized(inputs: list[list[Any]], sets: list[Arguments], place: int) -> list[list[Any]]:
    """Gives the peers float weights, so that they do not pay for unpacking. Fewer of those fill the
    caches."""
    weight, dtype = sets[0]["weight"], sets[0]["input"].dtype
    count = -(-limits.beyond_cache_bytes() // (weight.rows * weight.columns * dtype.itemsize))
    for values, arguments in zip(inputs[:count], sets, strict=False):
        values[place] = dequantize(arguments["weight"]).to(dtype)
    return inputs[:count]


def _compiled(function: Callable[..., object], inputs: list[list[Any]]) -> list[Call]:
    import torch
    from torch._dynamo import config, utils

    torch.compiler.reset()
    graphs = utils.counters["stats"]["unique_graphs"]
    # Dynamo normally skips our package, so this peer would run eagerly without the patch.
    with config.patch(dont_skip_tracing=True):
        calls = _calls(torch.compile(function, dynamic=False), inputs)
        calls[0]()
    if utils.counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError("it made no graph")
    return calls


def _with_formula(call: BoundCall) -> BoundCall:
    """Follows an adapter's redirections until an operator has a PyTorch formula or no target, and
    returns that call."""
    from infini.backends.aten.formulas import FORMULAS

    is_last = call.contract.name in FORMULAS or call.contract.target is None
    return call if is_last else _with_formula(call.redirected())


def _calls(function: Callable[..., object], inputs: list[list[Any]]) -> list[Call]:
    return [functools.partial(function, *values) for values in inputs]


def _formula_inputs(contract: Contract, names: tuple[str, ...], arguments: Arguments) -> list[Any]:
    from infini.dispatch.torch_bridge import Running

    call = _with_formula(conformance.bound(contract, arguments))
    running = Running(tuple(arguments.values()))
    return [
        given
        if isinstance(given := arguments.get(n), list | PackedWeight)
        else running.value(call.arguments[n])
        for n in names
    ]
