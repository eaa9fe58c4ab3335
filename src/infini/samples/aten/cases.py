"""The cases of a derived operator: each of its overloads, in each variant."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from infini.backends.aten.derived import exceptions, operators, rehearsal
from infini.core import dtypes, signatures
from infini.core.contract import Arguments, Contract
from infini.core.dtypes import DType
from infini.core.errors import InvalidArgument
from infini.core.signatures import Signature
from infini.dispatch.torch_bridge import torch_dtype
from infini.samples.arguments import bound, to_numpy, widened
from infini.samples.aten import NEED_A_GPU, draws, judges
from infini.samples.aten.inputs import inputs
from infini.samples.aten.results import expected
from infini.samples.generators import Array, InputGenerator
from infini.samples.registry import Case

_ALONG_AN_AXIS = exceptions.words_of("""
    {,internal_}{log_softmax,logcumsumexp} internal_softmax cum{max,min,sum} argsort sort topk
    kthvalue {,nan}median nanmean special_logsumexp frobenius_norm linalg_vecdot
""")
_SATURATING = exceptions.words_of("""
    tanh softplus mish elu special_expit log_sigmoid_forward logaddexp {,special_}logsumexp
    {,internal_}log_softmax internal_softmax
""")
"""The operators whose naive formulas overflow in `exp` although their results do not."""
_SCRATCH = {
    "log_sigmoid_forward": ("buffer",),
    "internal_batch_norm_with_update": ("reserve",),
}
"""Outputs that each implementation fills as its own backward operator likes."""
_FIXED_LAYOUTS = {"set": ("source",), "internal_scaled_mm": ("input", "mat2")}
_IN_OWN_DTYPE = ("nextafter", "internal_scaled_mm")


def cases(contract: Contract, dtype: DType) -> Iterator[Case]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates some of the functions.
        made = [case for form in contract.signatures for case in _cases(contract, form, dtype)]
    yield from made


def _cases(contract: Contract, signature: Signature, dtype: DType) -> Iterator[Case]:
    name = contract.name
    for label, given, out_dtype in _calls(name, signature, dtype):
        try:
            results = expected(name, signature, given)
        except RuntimeError as error:
            if dtype.bits == 16 and (rehearsal.lacks_kernel(error) or name in ("complex", "polar")):
                return
            raise
        tensors = [v for v in (*given.values(), *results.values()) if isinstance(v, torch.Tensor)]
        if dtype.bits == 16 and any(tensor.is_complex() for tensor in tensors):
            continue
        held = {dtypes.from_torch(tensor.dtype.to_real()) for tensor in tensors}
        if dtype not in held and (dtype is not dtypes.float32 or dtypes.float64 in held):
            continue  # The overload has dtypes of its own, and once is enough.
        if not any(result.numel() for result in results.values()):
            continue  # No implementation could get it wrong.
        if out_dtype:
            if not all(result.dtype is torch_dtype(dtype) for result in results.values()):
                continue
            results = {key: result.to(torch_dtype(out_dtype)) for key, result in results.items()}
        if len(contract.signatures) > 1:
            label = f"({signatures.show(signature)}), {label}"
        case = _case(contract, signature, dtype, label, given, results)
        if not out_dtype or _is_valid(contract, case):
            yield case


def _is_valid(contract: Contract, case: Case) -> bool:
    try:
        operators.check_for_providers(bound(contract, case.arguments))
    except InvalidArgument:
        return False
    return True


def _calls(
    name: str, signature: Signature, dtype: DType
) -> Iterator[tuple[str, Arguments, DType | None]]:
    """Yields each call's label, inputs and output dtype, which is `None` for the result's own."""
    make = functools.partial(inputs, name, signature, torch_dtype(dtype))
    is_tagged = operators.is_tagged(name) and name not in judges.JUDGES
    is_pointwise = name in exceptions.ALSO_POINTWISE or (is_tagged and not _has_axis(signature))
    variants = [draws.SMALL, draws.LARGE]
    if is_pointwise or is_tagged or name in _ALONG_AN_AXIS:
        variants += [draws.LONG, draws.THREE_AXES]
    if not is_pointwise or any(
        p.type in ("bool", "int", "str") or p.is_optional for p in signature
    ):
        variants.append(draws.FLIPPED)
    for variant in variants:
        yield variant.label, make(variant), None
    if name in _SATURATING:
        given = make(draws.SMALL)
        yield "large values", {**given, "input": given["input"] * 256}, None
    if not is_pointwise:
        return

    # The contract allows these, so a provider that takes pointers has to serve or decline them.
    given = make(draws.SMALL)
    wide = [key for key, value in given.items() if getattr(value, "ndim", 0) == 2]
    if len(wide) > 1:
        yield f"`{wide[-1]}` broadcast", {**given, wide[-1]: given[wide[-1]][0]}, None
    if dtype is dtypes.float32 and signature[-1].type == "out":
        for key, value in given.items():  # An exact operator's result then fits the output.
            if getattr(value, "dtype", None) is torch.float32:
                given = {**given, key: value.half().float()}
        yield "output in float16", given, dtypes.float16


def _has_axis(signature: Signature) -> bool:
    return any(parameter.name == "dim" for parameter in signature)


def _case(
    contract: Contract,
    signature: Signature,
    dtype: DType,
    label: str,
    given: Arguments,
    results: dict[str, torch.Tensor],
) -> Case:
    name, arguments = contract.name, {key: _plain(value) for key, value in given.items()}
    unspecified = list(_SCRATCH.get(name, ()))
    if given.get("reduction") == 0 and "total_weight" in results:
        unspecified.append("total_weight")
    for key, result in results.items():
        if key not in given:
            if result.shape == (0,) and key in exceptions.SPARE_OUTPUTS.get(name, ()):
                unspecified.append(key)
                # Accelerators fill the statistics that the CPU leaves out.
                result = given["running_mean"] if key.startswith("save_") else result
            arguments[key] = _unlike(to_numpy(result))
    arguments = {p.name: arguments[p.name] for p in signature}

    judge = None
    tolerance = contract.tolerance.of(dtype)[0]
    if name in NEED_A_GPU:
        wide = {k: v.double() if isinstance(v, torch.Tensor) else v for k, v in given.items()}
        right = expected(name, signature, wide)["out"].numpy()
        judge = functools.partial(_judge_by_result, right, tolerance)
    elif name in judges.JUDGES:
        before = arguments
        if name == "random":  # With no limit, it draws up to where the dtype's integers get gaps.
            before = {"to": int(2 / torch.finfo(torch_dtype(dtype)).eps) + 1, **arguments}
        judge = functools.partial(_judge, name, before, list(results), tolerance)
    fixed = tuple(key for key in _FIXED_LAYOUTS.get(name, ()) if key in arguments)
    return Case(label, arguments, name in _IN_OWN_DTYPE, judge, tuple(unspecified), fixed)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    if isinstance(value, list):
        return list(map(_plain, value))
    return dtypes.from_torch(value) if isinstance(value, torch.dtype) else value


def _unlike(result: Array) -> Array:
    """An output in which an element that is not written shows."""
    if result.dtype == bool:
        return np.array(~result)
    filled = InputGenerator(dtypes.BY_NAME[result.dtype.name], "").output(*result.shape)
    with np.errstate(invalid="ignore"):
        filled[(result == filled) | (result != result)] = 92
    return filled


def _judge(
    name: str, before: Arguments, written: list[str], tolerance: float, after: Arguments
) -> None:
    given = {key: widened(v) if isinstance(v, np.ndarray) else v for key, v in before.items()}
    judges.JUDGES[name](given, [widened(after[key]) for key in written], tolerance)


def _judge_by_result(right: Array, tolerance: float, after: Arguments) -> None:
    judges.require_close("`out`", widened(after["out"]), right, tolerance)
