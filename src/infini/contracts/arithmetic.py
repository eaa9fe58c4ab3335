"""Arithmetic on two tensors."""

from collections.abc import Sequence
from typing import Any

from infini.contracts import checks
from infini.core import dtypes, signatures
from infini.core.contract import Tolerance, contract
from infini.core.tensor import Number, Options, Tensor

_TOLERANCE = Tolerance(1e-7, 1e-3, (1e-2, 5e-3))
_NUMERIC = (*dtypes.FLOATS, *dtypes.INTEGERS)
_ACCEPTED = (*dtypes.REALS, dtypes.complex64, dtypes.complex128)


def _check_pair(input: Tensor, other: Tensor, out: Tensor) -> None:
    checks.dtype_in(input, _ACCEPTED)
    checks.same_dtype(input, other)
    shape = checks.broadcast(input.shape, other.shape)
    if shape is None:
        checks.refuse("other", f"a shape that broadcasts with {input.shape}", other.shape)
    checks.output(out, shape, input.dtype)


def _check_keys(name: str, given: object, known: Sequence[str]) -> None:
    if not isinstance(given, dict):
        checks.refuse(name, "a dict", repr(given), TypeError)
    for key in given:
        checks.require(key in known, name, f"keys among {', '.join(known)}", repr(key))


def _check_config(config: dict[str, Any]) -> None:
    _check_keys("config", config, ("num_warps", "num_stages", "constexprs", "auto_tuning"))
    if "auto_tuning" in config:
        checks.require(len(config) == 1, "config", "no key beside auto_tuning", list(config))
        known = ("warmup_milliseconds", "repetition_milliseconds", "keys", "candidates")
        _check_keys("config['auto_tuning']", config["auto_tuning"], known)
    _check_keys("config['constexprs']", config.get("constexprs", {}), ("BLOCK_SIZE",))
    given = {**config, **config.get("constexprs", {})}
    for key, rule, allowed in (
        ("num_warps", "a power of two up to 32", [1 << n for n in range(6)]),
        ("num_stages", "an int from 0 to 16", list(range(17))),
        ("BLOCK_SIZE", "a power of two up to 65536", [1 << n for n in range(17)]),
    ):
        value = given.get(key, 1)
        is_allowed = type(value) is int and value in allowed
        checks.require(is_allowed, "config", f"{key} to be {rule}", repr(value))


@contract(
    "input, other, out",
    "input, other, alpha: float, out",
    tolerance=_TOLERANCE,
    tested_dtypes=_NUMERIC,
    keyword_only=(*signatures.KEYWORD_ONLY, *signatures.parse("config: dict?")),
)
def add(
    input: Tensor, other: Tensor, alpha: Number | None, out: Tensor, config: Options | None
) -> None:
    """`out = input + alpha * other`, with broadcasting. Integers need a whole `alpha`, and wrap.

    The keyword `config` sets the Triton kernel's launch, and other slots ignore it. It is a dict of
    `num_warps`, `num_stages` and `constexprs`, as in `{"constexprs": {"BLOCK_SIZE": 1024}}`. It may
    instead hold only `auto_tuning`, which leaves the launch as it is: tuning waits for the device.
    """
    _check_pair(input, other, out)
    if config is not None:
        _check_config(config.items)
    if alpha is not None and (input.dtype in dtypes.INTEGERS or input.dtype is dtypes.bool_):
        checks.require(alpha.is_whole(), "alpha", f"to be whole for {input.dtype}", alpha)
        checks.within(alpha, -(2**63), 2**63 - 1024)


@contract("input, other, out", tolerance=_TOLERANCE, tested_dtypes=_NUMERIC)
def mul(input: Tensor, other: Tensor, out: Tensor) -> None:
    """`out = input * other`, with broadcasting. Integers wrap."""
    _check_pair(input, other, out)
