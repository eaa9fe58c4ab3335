"""What `accelerate` logs: which operators serve each module on its device, or why none does."""

import inspect
import logging
from collections import Counter

import torch
from torch import nn

from infini.integrations.acceleration import bytecode, devices, encoders, traced
from infini.integrations.acceleration.quantized import QuantizedWeight
from infini.integrations.acceleration.replacement import Replacement, Unary, Whole

LOG = logging.getLogger("infini")
_ONLY_READ = "its parent uses its weights and does not call it"


def report(model: nn.Module, outcomes: dict[nn.Module, type[Replacement] | str]) -> None:
    """Logs what was accelerated. An outcome that is a string is why the module was left as is."""
    replaced: Counter[tuple[str, str]] = Counter()
    reasons: dict[nn.Module, tuple[str, str]] = {}
    served: list[nn.Module] = []
    unserved: dict[str, str] = {}
    places = devices.where_each_runs(model)
    by_parents = _decided_by_parents(outcomes, places)
    for module, device in places.items():
        if (outcome := outcomes.get(module)) is None:
            continue
        name = type(module).__name__ + ("" if device.type == "cpu" else f" on {device.type}")
        decided = by_parents.get(module)
        if decided is None and _is_packed_table(module):
            decided = ("quantized_embedding",)
        if isinstance(decided, tuple):
            replaced[name, ", ".join(decided)] += 1
            served.append(module)
        elif isinstance(outcome, str):
            reasons[module] = name, outcome
        elif objection := devices.objection(device):
            unserved[device.type] = objection
            reasons[module] = name, "the device has no kernels of ours"
        elif decided:
            reasons[module] = name, decided
        elif operators := _operators(outcome, module, device.type == "cpu"):
            replaced[name, ", ".join(operators)] += 1
            served.append(module)
        elif issubclass(outcome, Whole | traced.Traced):
            reasons[module] = name, "it is replaced only on the CPU"
        elif issubclass(outcome, Unary):  # The others only pass tensors on to their children.
            reasons[module] = name, "our kernels would save it no launch"
    for (name, operators_used), count in replaced.items():
        LOG.info("accelerate: replaced %d %s: %s", count, name, operators_used)
    _report_left(model, reasons, served)
    for where, why in unserved.items():
        LOG.warning("accelerate: layers on %s run as before until they are moved: %s", where, why)
    if not (replaced or unserved):
        LOG.warning("accelerate: nothing in this %s was replaced", type(model).__name__)


def _report_left(
    model: nn.Module, reasons: dict[nn.Module, tuple[str, str]], served: list[nn.Module]
) -> None:
    """Logs the modules that were left unchanged, those with the most weights first. A tied weight
    counts once, and as served if any of its modules is served."""
    counted = {weight for module in served for weight in module.parameters(recurse=False)}
    sizes: Counter[tuple[str, str]] = Counter()
    for module, reason in reasons.items():
        own = set(module.parameters(recurse=False))
        sizes[reason] += sum(map(_size, own - counted))
        counted |= own
    counts, total = Counter(reasons.values()), sum(map(_size, model.parameters()))
    for (name, why), size in sizes.most_common():
        share = f" ({_percent(size / total)} of the weights)" if size else ""
        LOG.info("accelerate: left %d %s: %s%s", counts[name, why], name, why, share)


def _is_packed_table(module: nn.Module) -> bool:
    """Whether the module is an embedding with a quantised weight. Such a weight itself performs the
    look-up for torch's own `forward`."""
    is_table = isinstance(module, nn.Embedding)
    return is_table and type(module._parameters.get("weight")) is QuantizedWeight


def _size(weight: torch.Tensor) -> int:
    return 0 if isinstance(weight, nn.UninitializedParameter) else weight.numel()


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _decided_by_parents(
    outcomes: dict[nn.Module, type[Replacement] | str], places: dict[nn.Module, torch.device]
) -> dict[nn.Module, tuple[str, ...] | str]:
    """For each module that its parent does not call: the operators that do its work, or why not."""
    decided: dict[nn.Module, tuple[str, ...] | str] = {}
    for parent, device in places.items():
        kind = outcomes.get(parent)
        is_reached = parent not in decided and not devices.objection(device)
        if is_reached and isinstance(kind, type) and _operators(kind, parent, device.type == "cpu"):
            absorbed = kind.absorbed(parent)
            for name, inner in parent.named_modules(remove_duplicate=False) if absorbed else ():
                if name in absorbed:
                    decided[inner] = absorbed[name]
        else:
            for child, why in _bypassed(parent).items():
                decided.setdefault(child, why)
    return decided


def _bypassed(parent: nn.Module) -> dict[nn.Module, str]:
    """Returns the modules that torch's own code for the parent does not call, each with why."""
    if _runs_as(parent, nn.MultiheadAttention):
        return dict.fromkeys(parent.children(), _ONLY_READ)
    if _runs_as(parent, nn.TransformerEncoderLayer) and encoders.may_fuse(parent):
        inner = (each for each in parent.modules() if each is not parent)
        return dict.fromkeys(inner, "torch's fused encoder layer does not call it")
    return dict.fromkeys(bytecode.children_only_read(parent), _ONLY_READ)


def _runs_as(module: nn.Module, base: type[nn.Module]) -> bool:
    """Whether its `forward` is that of `base`, or names a `forward` and so may call that one."""
    if not isinstance(module, base):
        return False
    forward = type(module).forward
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return forward is base.forward or code is None or "forward" in code.co_names


def _operators(kind: type[Replacement], module: nn.Module, is_cpu: bool) -> tuple[str, ...]:
    if issubclass(kind, traced.Traced):
        return kind.operators_of(module) if is_cpu else ()
    on_accelerator = kind.on_accelerator(module)
    return kind.operators if is_cpu and "quantized_linear" not in on_accelerator else on_accelerator
