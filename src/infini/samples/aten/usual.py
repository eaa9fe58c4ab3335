"""The value that a parameter takes where its operator needs no particular one."""

from typing import Any

import torch

from infini.core.contract import Arguments
from infini.core.signatures import Parameter
from infini.samples.aten.draws import Draw

# A parameter takes the first value found: under `name:type` and then `name` in its operator's
# entries, then likewise in these tables, then under its type.
_USUAL: Arguments = {
    "dim:[int]": [1],
    "dims:[int]": None,
    "reduction:int": 1,
    "reduction:str": "sum",
    "reduce:bool": None,
    "size_average": None,
    "ignore_index": 2,
    "rounding_mode": "floor",
    "approximate": "tanh",
    "interpolation": "linear",
    "norm": "ortho",
    "UPLO": "L",
    "driver": None,
    "half_to_float": False,
    "sparse_grad": False,
    "dtype": torch.float64,
    "input_dtype": torch.float64,
    "out_dtype": torch.float32,
    "alpha": 1.5,
    "min:float": -0.25,
    "min_val": -0.25,
    "lower": 0.25,
    "k": 2,
    "n:float": 3.0,
    "eps": 0.125,
    "int": 1,
    "float": 0.625,
    "bool": True,
}
_FLIPPED: Arguments = {
    "dim:int": 0,
    "dim:[int]": [0],
    "diagonal": -1,
    "reduction:int": 0,
    "reduction:str": "none",
    "approximate": "none",
    "UPLO": "U",
    "bool": False,
}


def value_of(d: Draw, parameter: Parameter, arguments: Arguments) -> Any:
    name, kind, is_optional, _ = parameter
    keys = (f"{name}:{kind}", name)
    if is_optional and d.is_flipped and not any(key in arguments for key in keys):
        return None
    usual = _USUAL | _FLIPPED if d.is_flipped else _USUAL
    for table in (arguments, usual):
        for key in keys:
            if key in table:
                return table[key]
    if kind == "[T]":
        return [d.floats(*d.shape), d.floats(*d.shape)]
    return d.floats(*d.shape) if kind in ("tensor", "inout") else usual[kind]
