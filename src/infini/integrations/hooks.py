"""Connects the operators to torch, if and when the program imports it."""

import functools
from typing import Any

from infini.core import _launcher, surface
from infini.integrations.imports import when_imported


def install() -> None:
    surface.for_each_function(_give_detour)
    when_imported("torch", _add_namespace)
    when_imported("torch._dynamo", _introduce_to_dynamo)


def _give_detour(function: _launcher.Operator) -> None:
    function._detour = functools.partial(_detour, function)


def _detour(function: _launcher.Operator, /, *arguments: Any, **keywords: Any) -> Any:
    from infini.integrations.dispatcher import detour

    return detour.call(function, arguments, keywords)


def _add_namespace() -> None:
    from infini.integrations.dispatcher import namespace

    namespace.install()


def _introduce_to_dynamo() -> None:
    """Dynamo then calls an operator with fake tensors, which take the detour."""
    import torch

    surface.for_each_function(torch.compiler.allow_in_graph)
