"""Connects the operators to torch, if and when the program imports it."""

import functools
from typing import Any

from infini.dispatch import surface
from infini.dispatch.planner import Planner
from infini.integrations import traceable
from infini.integrations.imports import when_imported
from infini.runtime import _launcher, profiler, readers, threads
from infini.runtime.forking import delays_fork

# The packages that Dynamo must skip. After giving up on a function, Dynamo would otherwise compile
# the planner's frames beneath that function one by one.
_NOT_FOR_DYNAMO = (
    "core",
    "runtime",
    "dispatch",
    "jit",
    "lang",
    "contracts",
    "backends",
    "integrations.dispatcher",
    "integrations.device",
    "integrations.hooks",
    "integrations.profiling",
)


def install() -> None:
    surface.for_each_function(_connect_to_dispatcher)
    when_imported("torch", _connect)
    when_imported("torch._dynamo", _introduce_to_dynamo)
    when_imported("torch._inductor.fx_passes.post_grad", _mend_inductor)


def _connect_to_dispatcher(function: _launcher.Operator) -> None:
    function._call_through_torch = functools.partial(_call_through_torch, function)


@delays_fork
def _call_through_torch(function: _launcher.Operator, /, *arguments: Any, **keywords: Any) -> Any:
    from infini.integrations.dispatcher import calls

    return calls.call(function, arguments, keywords)


@delays_fork
def _connect() -> None:
    from infini.integrations import profiling
    from infini.integrations.dispatcher import namespace

    namespace.install()
    profiling.install()
    threads.reconsider()


@delays_fork
def _mend_inductor() -> None:
    from infini.integrations.dispatcher import inductor

    inductor.install()


@delays_fork
def _introduce_to_dynamo() -> None:
    """Registers the operators with Dynamo, which then calls them with fake tensors. Such calls go
    through torch's dispatcher."""
    import torch
    from torch._dynamo import trace_rules

    from infini.integrations import profiling

    surface.for_each_function(torch.compiler.allow_in_graph)
    substitute = torch.compiler.substitute_in_graph(_launcher.run_calls, skip_signature_check=True)
    substitute(traceable.run_calls)
    for package in _NOT_FOR_DYNAMO:
        trace_rules.add(f"infini.{package}")
    frames: Any = torch._C._dynamo.eval_frame
    # This private API may be missing, and an error here would fail torch's own import.
    if not hasattr(frames, "_FrameExecStrategy"):
        return
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    planning = Planner.__call__, Planner.summarize, readers._convert
    for entry in (*planning, profiler.on_call, profiling.open_range, _call_through_torch):
        frames.set_code_exec_strategy(entry.__code__, with_callees)
