"""Arithmetic on two tensors, or on a tensor and a number."""

from collections.abc import Sequence
from typing import Any

from infini.contracts import checks
from infini.core import dtypes, signatures
from infini.core.contract import Tolerance, contract
from infini.core.errors import Declined
from infini.core.tensor import Number, Options, Tensor

_TOLERANCE = Tolerance(1e-7, 1e-3, (1e-2, 5e-3))
_NUMERIC = (*dtypes.FLOATS, *dtypes.INTEGERS)
_ACCEPTED = (*dtypes.REALS, dtypes.complex64, dtypes.complex128)
_LAUNCH_KEYS = ("num_warps", "num_stages", "constexprs")
_TUNING = "config['auto_tuning']"
_TUNING_TIMES = ("warmup_milliseconds", "repetition_milliseconds")


def _check_pair(input: Tensor, other: Tensor | Number, out: Tensor) -> None:
    checks.dtype_in(input, _ACCEPTED)
    if isinstance(other, Number):
        checks.dtype_in(input, [dtype for dtype in _ACCEPTED if dtype is not dtypes.bool_])
        checks.whole_for(other, input.dtype)
        checks.output(out, input.shape, input.dtype)
        return
    checks.same_dtype(input, other)
    shape = checks.broadcast(input.shape, other.shape)
    if shape is None:
        checks.refuse("other", f"a shape that broadcasts with {input.shape}", other.shape)
    checks.output(out, shape, input.dtype)


def decline_numbers(call: Any) -> None:
    """Declines a call that has a number as an operand. Providers' adapters expect tensors, since
    they were written before the forms that take numbers."""
    for name in ("input", "other"):
        if isinstance(call.arguments[name], Number):
            raise Declined(f"`{name}` is a number")


def _check_keys(name: str, given: object, known: Sequence[str]) -> None:
    if not isinstance(given, dict):
        checks.refuse(name, "a dict", repr(given), TypeError)
    for key in given:
        checks.require(key in known, name, f"keys among {', '.join(known)}", repr(key))


def _check_config(config: dict[str, Any]) -> None:
    _check_keys("config", config, (*_LAUNCH_KEYS, "auto_tuning"))
    if "auto_tuning" in config:
        checks.require(len(config) == 1, "config", "no key beside auto_tuning", list(config))
        _check_keys(_TUNING, config["auto_tuning"], (*_TUNING_TIMES, "keys", "candidates"))
    else:
        _check_launch("config", config)


def check_tuning(tuning: dict[str, Any]) -> None:
    """Checks the tuning options, for the slot that tunes. The contract does not check them, because
    released versions accepted any values."""
    for key in _TUNING_TIMES:
        value = tuning.get(key, 0)
        is_allowed = isinstance(value, int | float) and 0 <= value <= 10_000
        checks.require(is_allowed, _TUNING, f"{key} to be a number from 0 to 10000", repr(value))
    keys, candidates = tuning.get("keys", []), tuning.get("candidates", [])
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        checks.refuse(f"{_TUNING}['keys']", "a list of names", repr(keys), TypeError)
    if not isinstance(candidates, list | tuple):
        checks.refuse(f"{_TUNING}['candidates']", "a list of dicts", repr(candidates), TypeError)
    for index, candidate in enumerate(candidates):
        _check_launch(f"{_TUNING}['candidates'][{index}]", candidate)


def _check_launch(name: str, config: dict[str, Any]) -> None:
    _check_keys(name, config, _LAUNCH_KEYS)
    _check_keys(f"{name}['constexprs']", config.get("constexprs", {}), ("BLOCK_SIZE",))
    given = {**config, **config.get("constexprs", {})}
    for key, rule, allowed in (
        ("num_warps", "a power of two up to 32", [1 << n for n in range(6)]),
        ("num_stages", "an int from 0 to 16", list(range(17))),
        ("BLOCK_SIZE", "a power of two up to 65536", [1 << n for n in range(17)]),
    ):
        value = given.get(key, 1)
        is_allowed = type(value) is int and value in allowed
        checks.require(is_allowed, name, f"{key} to be {rule}", repr(value))


@contract(
    "input, other, out",
    "input, other, alpha: float, out",
    "input, other: float, out",
    tolerance=_TOLERANCE,
    tested_dtypes=_NUMERIC,
    keyword_only=(*signatures.KEYWORD_ONLY, *signatures.parse("config: dict?")),
    check_for_providers=decline_numbers,
)
def add(
    input: Tensor, other: Tensor | Number, alpha: Number | None, out: Tensor, config: Options | None
) -> None:
    """`out = input + alpha * other`, with broadcasting. Integers need whole numbers, and wrap.

    The keyword `config` sets the Triton kernel's launch, and other slots ignore it. It is a dict of
    `num_warps`, `num_stages` and `constexprs`, as in `{"constexprs": {"BLOCK_SIZE": 1024}}`. It may
    instead hold only `auto_tuning`, a dict with which the first call times some launches, and so
    waits for the device. The fastest is kept in the cache for that model of device, dtype and kind
    of layout. A call that a graph captures times nothing. Each of its keys may be left out, and
    a malformed value gives a warning and no tuning:

    - `candidates`: a list of such dicts, of which those that do not compile are passed over. By
      default there are up to five.
    - `warmup_milliseconds`, `repetition_milliseconds`: how long each runs before it is timed, and
      while it is. By default 5 and 25.
    - `keys`: the names of the sizes for which to tune apart. `add` has only its count of elements,
      so any name tunes each count, and `[]` tunes once. By default each power of two is tuned.
    """
    _check_pair(input, other, out)
    if config is not None:
        _check_config(config.items)
    if alpha is not None:
        checks.whole_for(alpha, input.dtype)


@contract(
    "input, other, out",
    "input, other: float, out",
    tolerance=_TOLERANCE,
    tested_dtypes=_NUMERIC,
    check_for_providers=decline_numbers,
)
def mul(input: Tensor, other: Tensor | Number, out: Tensor) -> None:
    """`out = input * other`, with broadcasting. Integers need a whole number, and wrap.

    A number is not rounded to 16 bits first, here or in `add`.
    """
    _check_pair(input, other, out)
