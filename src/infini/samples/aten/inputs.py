"""Valid arguments for every overload of every derived operator."""

from typing import Any

import torch

from infini.backends.aten.derived import exceptions
from infini.core.contract import Arguments
from infini.core.signatures import Signature
from infini.samples.aten.draws import SMALL, Draw, Variant
from infini.samples.aten.entries import particular_arguments
from infini.samples.aten.usual import value_of


def inputs(
    name: str, signature: Signature, dtype: torch.dtype = torch.float32, variant: Variant = SMALL
) -> Arguments:
    """A value for each parameter that is not only an output."""
    d = Draw(name, variant)
    arguments = particular_arguments(d)
    if name == "float_power" and signature[0].type == "inout":  # Its result is always float64.
        dtype = torch.float64
    if dtype.itemsize == 2 and variant is SMALL:
        arguments["dtype"] = torch.float32
    complex_dtype = torch.complex128 if dtype is torch.float64 else torch.complex64
    casts = {torch.float64: dtype, torch.complex128: complex_dtype}
    if name in exceptions.ON_INTEGERS and not dtype.is_floating_point:
        casts = {torch.int64: dtype}

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(casts.get(value.dtype, value.dtype), copy=True)
        if isinstance(value, list):
            return list(map(cast, value))
        return casts.get(value, value) if isinstance(value, torch.dtype) else value

    return {p.name: cast(value_of(d, p, arguments)) for p in signature if p.type != "out"}
