"""What `accelerate` logs: which operators serve each module on its device, or why none does."""

import inspect
import logging
from collections import Counter

import torch
from torch import nn

from infini.integrations.acceleration import devices, encoders
from infini.integrations.acceleration.replacement import Replacement, Unary, Whole

LOG = logging.getLogger("infini")


def report(model: nn.Module, outcomes: dict[nn.Module, type[Replacement] | str]) -> None:
    """A string is the reason why the module was left."""
    replaced: Counter[tuple[str, str]] = Counter()
    left: Counter[tuple[str, str]] = Counter()
    unserved: dict[str, str] = {}
    places = devices.where_each_runs(model)
    by_parents = _decided_by_parents(outcomes, places)
    for module, device in places.items():
        if (outcome := outcomes.get(module)) is None:
            continue
        name = type(module).__name__ + ("" if device.type == "cpu" else f" on {device.type}")
        decided = by_parents.get(module)
        if isinstance(decided, tuple):
            replaced[name, ", ".join(decided)] += 1
        elif isinstance(outcome, str):
            left[name, outcome] += 1
        elif objection := devices.objection(device):
            unserved[device.type] = objection
            left[name, "the device has no kernels of ours"] += 1
        elif decided:
            left[name, decided] += 1
        elif operators := _operators(outcome, module, device.type == "cpu"):
            replaced[name, ", ".join(operators)] += 1
        elif issubclass(outcome, Whole):
            left[name, "it is replaced only on the CPU"] += 1
        elif issubclass(outcome, Unary):  # The others only pass tensors on to their children.
            left[name, "our kernels would save it no launch"] += 1
    for verb, counts in (("replaced", replaced), ("left", left)):
        for (name, detail), count in counts.items():
            LOG.info("accelerate: %s %d %s: %s", verb, count, name, detail)
    for where, why in unserved.items():
        LOG.warning("accelerate: layers on %s run as before until they are moved: %s", where, why)
    if not (replaced or unserved):
        LOG.warning("accelerate: nothing in this %s was replaced", type(model).__name__)


def _decided_by_parents(
    outcomes: dict[nn.Module, type[Replacement] | str], places: dict[nn.Module, torch.device]
) -> dict[nn.Module, tuple[str, ...] | str]:
    """For each module that its parent does not call: the operators that do its work, or why not."""
    decided: dict[nn.Module, tuple[str, ...] | str] = {}
    for parent, device in places.items():
        kind = outcomes.get(parent)
        is_reached = parent not in decided and not devices.objection(device)
        if is_reached and isinstance(kind, type) and _operators(kind, parent, device.type == "cpu"):
            for name, operators in kind.absorbed(parent).items():
                if (child := parent._modules.get(name)) is not None:
                    decided[child] = operators
        else:
            for child, why in _bypassed(parent).items():
                decided.setdefault(child, why)
    return decided


def _bypassed(parent: nn.Module) -> dict[nn.Module, str]:
    """Returns the modules that torch's own code for the parent does not call, each with why."""
    if _runs_as(parent, nn.MultiheadAttention):
        return dict.fromkeys(parent.children(), "its parent uses its weights and does not call it")
    if _runs_as(parent, nn.TransformerEncoderLayer) and encoders.may_fuse(parent):
        inner = (each for each in parent.modules() if each is not parent)
        return dict.fromkeys(inner, "torch's fused encoder layer does not call it")
    return {}


def _runs_as(module: nn.Module, base: type[nn.Module]) -> bool:
    """Whether its `forward` is that of `base`, or names a `forward` and so may call that one."""
    if not isinstance(module, base):
        return False
    forward = type(module).forward
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return forward is base.forward or code is None or "forward" in code.co_names


def _operators(kind: type[Replacement], module: nn.Module, is_cpu: bool) -> tuple[str, ...]:
    on_accelerator = kind.on_accelerator(module)
    return kind.operators if is_cpu and "quantized_linear" not in on_accelerator else on_accelerator
