"""Judges a call's results against the float64 reference.

A contract's tolerance suits well-conditioned inputs, and random ones are not always so: a sum may
cancel, or two scores may differ only in digits that float32 lacks. So an element that misses the
tolerance gets a second hearing, which the counts report apart. It passes if PyTorch gives it in
the call's own dtypes, if it is off by one rounding of the largest input, or if the reference moves
as far when the inputs move by a few roundings.
"""

import functools

import numpy as np

from infini import conformance
from infini.core import dtypes
from tests.properties.drawing import arrays_in, dtype_of, replaced
from tests.properties.unspecified import UNSPECIFIED

_ROUNDINGS = 8
_ROW_ROUNDINGS = 4
_NUDGES = 24


class Oracle:
    def __init__(self, contract, case):
        self._contract, self._case = contract, case
        self._arrays = arrays_in(case.arguments)
        self._floats = {n: dtype_of(x) for n, x in self._arrays.items() if dtype_of(x).is_float}
        # An operator that computes in float32 whatever its inputs says so by its tolerance.
        can_be_wide = max(contract.tolerance.of(dtypes.float64)) < 2.0**-23
        is_wide = can_be_wide and set(self._floats.values()) == {dtypes.float64}
        self._epsilon = 2.0 ** (-52 if is_wide else -23)
        self._verdicts = {}

    def judge(self, results):
        """Names the way in which the results passed, or raises `AssertionError`."""
        key = tuple(result.tobytes() for result in results.values())
        if key not in self._verdicts:
            with np.errstate(all="ignore"):
                self._verdicts[key] = self._judge(results)
        return self._verdicts[key]

    def _judge(self, results):
        is_unspecified = UNSPECIFIED.get(self._contract.name)
        if is_unspecified and is_unspecified(**self._case.arguments):
            return "unspecified"
        if self._case.judge:
            absent = dict.fromkeys(self._contract.parameter_names)
            self._case.judge(absent | replaced(self._case.arguments, results))
            return "right"
        verdict = "right"
        for name, actual in results.items():
            if not actual.size:  # ATen may lack a kernel for a call that needs none.
                continue
            expected = self._expected[name]
            is_wrong = ~self._is_near(actual, expected)
            if is_wrong.any():
                verdict = "ill-conditioned"
                is_wrong = self._second_hearing(name, actual, is_wrong)
            if is_wrong.any():
                place = tuple(np.argwhere(is_wrong)[0].tolist())
                raise AssertionError(
                    f"`{name}` is wrong in {is_wrong.sum()} of {actual.size} places. "
                    f"At {place}: {actual[place]}, not {expected[place]}"
                )
        return verdict

    @functools.cached_property
    def _expected(self):
        return self._reference(self._case)

    def _reference(self, case):
        return arrays_in(conformance.reference(self._contract, case))

    def _tolerance(self, stored):
        first = next(iter(self._floats.values()), stored)
        return map(max, self._contract.tolerance.of(first), self._contract.tolerance.of(stored))

    def _is_near(self, actual, expected, slack=0.0):
        stored = dtype_of(actual)
        if not stored.is_float:
            return np.asarray(actual == expected.astype(actual.dtype))
        rtol, atol = self._tolerance(stored)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        bound = atol + rtol * abs(expected) + slack
        is_near = np.asarray((abs(actual - expected) <= bound) & np.isfinite(expected))
        if not is_near.all():  # NaN, infinities, and what the dtype can only round to one or to 0.
            is_near |= np.isnan(actual) & np.isnan(expected)
            for edge in (expected, expected - bound, expected + bound):
                is_near |= actual == edge.astype(stored.numpy).astype(np.float64)
        return is_near

    def _second_hearing(self, name, actual, is_wrong):
        expected = self._expected[name]
        as_torch = self._reference(self._case._replace(exact_dtypes=True))[name]
        is_wrong = is_wrong & ~self._is_near(actual, as_torch)
        is_inexact = dtype_of(actual).is_float and any(self._tolerance(dtype_of(actual)))
        if is_inexact:
            is_wrong &= ~self._is_near(actual, expected, self._epsilon * self._largest_input())
            is_wrong &= ~self._is_near(actual, self._reference(self._flushed())[name])
        for seed in range(_NUDGES):
            if not is_wrong.any():
                break
            moved = self._reference(self._nudged(seed))[name]
            is_wrong &= ~self._is_near(actual, moved)
            if is_inexact:
                distance = abs(moved.astype(np.float64) - expected.astype(np.float64))
                is_wrong &= ~self._is_near(actual, expected, np.nan_to_num(distance, posinf=0))
        return is_wrong

    def _largest_input(self):
        sizes = [abs(self._arrays[name].astype(np.float64)) for name in self._floats]
        return max(size.max(initial=0, where=np.isfinite(size)) for size in sizes)

    def _flushed(self):
        """Inexact operators may count subnormal inputs as 0."""
        arrays = {name: self._arrays[name] for name in self._floats}
        changes = {
            name: np.where(abs(x.astype(np.float64)) < 2.0**-126, np.zeros_like(x), x)
            for name, x in arrays.items()
        }
        return self._case._replace(arguments=replaced(self._case.arguments, changes))

    def _nudged(self, seed):
        """Moves each value a little, and each row as a whole, as the rounding of its sum would.

        Equal values in a row move alike, and so do equal rows, so that a tie stays one. Rows that
        differ move apart however many values they share, because their sums round apart too.
        """
        random = np.random.default_rng(seed)
        factor = random.integers(2**63, dtype=np.uint64) | np.uint64(1)
        changes = {}
        for name in self._floats:
            values = self._arrays[name].astype(np.float64)
            bits = np.atleast_1d(values).view(np.uint64)
            hashes = (bits ^ bits >> np.uint64(29)) * factor
            places = random.integers(2**63, size=bits.shape[-1], dtype=np.uint64) | np.uint64(1)
            row_hashes = (hashes * places).sum(-1, keepdims=True)
            noise = _signed(hashes) * _ROUNDINGS + _signed(row_hashes) * _ROW_ROUNDINGS
            drift = max(values.shape, default=0) ** 0.5 * (seed % 3 - 1)  # As in a long sum.
            roundings = noise.reshape(values.shape) + drift
            values = np.asarray(values * (1 + roundings * self._epsilon))
            is_kept = self._case.exact_dtypes
            changes[name] = values.astype(self._arrays[name].dtype) if is_kept else values
        return self._case._replace(arguments=replaced(self._case.arguments, changes))


def _signed(hashes):
    """Maps 64-bit hashes to floats from -1 to 1."""
    return hashes.view(np.int64) / 2.0**63
