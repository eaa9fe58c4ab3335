"""Elementary functions for float32 and float64, written in the vector language.

`fast_math` selects a cheaper float32 approximation, whose relative error of at most 5e-5 is lost in
the rounding to a 16-bit result. The error bounds are in docs/vector-language.md. The tables of
polynomial coefficients are Chebyshev fits unless noted.
"""

import math
from collections.abc import Sequence

from infini.core.dtypes import SIGNED_OF_BITS, float32
from infini.jit.trace import target
from infini.jit.values import Value, constant, fma, intrinsic, maximum, minimum, select

# fmt: off
# These polynomials approximate (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP_FAST = (0.5, 0.1674189866950506, 0.04179198611287395)
_EXP = {
    32: (0.5, 0.1666657702559799, 0.041666554662050534, 0.008363173074513711,
         0.001392617611993558),
    64: (0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326141,
         0.0013888888888883752, 0.00019841269874800493, 2.4801587325533363e-05,
         2.7557255425746435e-06, 2.7557273661348637e-07, 2.510520637395701e-08,
         2.0914679376583935e-09),
}
# These approximate erfc(x) e^(x^2) / t as a polynomial in 2t - 1, where t = 1 / (1 + x / 2).
_ERFC_FAST = (0.5107909235781131, 0.34358204457642744, 0.13975008530339342, 0.018169602848618707,
               -0.010807060369454002, -0.002954459343693196, 0.0014693159027319332)
_ERFC = {
    32: (0.5107913479452255, 0.3435804652164478, 0.1397363243115952, 0.018217872704866002,
         -0.010756932415744129, -0.003215815401683039, 0.0015391452932627134,
         0.00035368151561642185, -0.00028274835257066395, 3.665325728573062e-05),
    64: (0.5107913526210115, 0.34358034220690536, 0.1397360462780236, 0.018221115753430276,
         -0.01075533094452084, -0.003239592533521941, 0.0015453060244376253,
         0.0004186480252833648, -0.00033153669034060673, -1.718566173749668e-05,
         7.223492391389934e-05, -1.707477121455408e-05, -1.0845998080139768e-05,
         8.061626648497283e-06, -5.695328911356867e-07, -1.8245577755819384e-06,
         1.016029076484496e-06, 2.5756567964739325e-09, -3.090483385124264e-07,
         1.6000721639294473e-07, 2.3120013934296395e-08, -5.604123098681145e-08,
         1.2053848057593199e-08, 7.483386373386363e-09, -2.9492003898066746e-09),
}
# These approximate the logarithm of the normal distribution's tail beyond x >= 0. They are minimax
# fits, weighted by roughly the square root of the tail. Both decrease without bound, so x needs no
# clamp. The error of GELU is then at most 7e-8, or 5e-6 with `fast_math`.
_LOG_TAIL = (-math.log(2), -0.797891899, -0.318235646, -0.0365855543, 0.00517993394,
             -0.000306024671, -4.52002663e-05, 1.04740695e-05, -6.30414505e-07)
_LOG_TAIL_FAST = (-math.log(2), -0.797592766, -0.319487722, -0.0350390806, 0.00449581951,
                   -0.000265909684)
# fmt: on
# ln(2) is split into a high and a low part. The high part's mantissa ends in zeros, so its product
# with an exponent is exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_MANTISSA_BITS = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial whose `coefficients` start with the constant term."""
    result = constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _reduce(x: Value, fast_math: bool, shift: int = 0) -> tuple[Value, Value, Sequence[float]]:
    """Writes x as n ln(2) + r. Returns 2^(n + shift - 1), r, and the table for r."""
    bits = x.dtype.bits
    # Adding `magic` rounds to an integer, and leaves the biased exponent in the low bits.
    magic = 1.5 * 2.0 ** _MANTISSA_BITS[bits] + _BIAS[bits] + shift - 1
    shifted = fma(x, math.log2(math.e), magic)
    n = shifted - magic
    half_scale = (shifted.view(SIGNED_OF_BITS[bits]) << _MANTISSA_BITS[bits]).view(x.dtype)
    if fast_math and x.dtype is float32:
        return half_scale, fma(n, -math.log(2), x), _EXP_FAST
    return half_scale, fma(n, -_LN2[bits][1], fma(n, -_LN2[bits][0], x)), _EXP[bits]


def exp(x: Value, fast_math: bool = False, never_positive: bool = False, shift: int = 0) -> Value:
    """Returns `e^x * 2^shift`. Results within twice the smallest normal number become 0, as
    subnormals are slow."""
    bias = _BIAS[x.dtype.bits]
    x = maximum(x, (1 - bias - shift) * math.log(2))
    if not never_positive:
        x = minimum(x, (bias + 1.25 - shift) * math.log(2))
    half_scale, r, table = _reduce(x, fast_math, shift)
    return polynomial(r, [2 * term for term in (1, 1, *table)]) * half_scale


def sigmoid(x: Value, fast_math: bool = False) -> Value:
    return 1 / (1 + exp(-x, fast_math))


def tanh(x: Value, fast_math: bool = False) -> Value:
    half_scale, r, table = _reduce(2 * minimum(abs(x), 20.0), fast_math)
    half_expm1 = fma(half_scale, fma(r * r, polynomial(r, table), r), half_scale - 0.5)
    return intrinsic("copysign", half_expm1 / (half_expm1 + 1), x)


def erfc(x: Value, fast_math: bool = False) -> Value:
    """Returns `1 - erf(x)`. Rounding x^2 adds a relative error of x^2 ULP, which is large only
    where the result is tiny."""
    size = abs(x)
    t = 1 / fma(size, 0.5, 1)
    table = _ERFC_FAST if fast_math and x.dtype is float32 else _ERFC[x.dtype.bits]
    tail = t * polynomial(fma(t, 2, -1), table) * exp(-size * size, fast_math, never_positive=True)
    return select(x < 0, 2 - tail, tail)


def erf(x: Value, fast_math: bool = False) -> Value:
    terms = range(11 if x.dtype is float32 else 19)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    far = intrinsic("copysign", 1 - erfc(abs(x), fast_math), x)
    return select(abs(x) < 1, x * polynomial(x * x, series), far)


def normal_cdf(x: Value, fast_math: bool = False) -> Value:
    if x.dtype is not float32:
        return 0.5 * erfc(x * -math.sqrt(0.5))
    log_tail = polynomial(abs(x), _LOG_TAIL_FAST if fast_math else _LOG_TAIL)
    tail = exp(log_tail, fast_math, never_positive=True)
    return select(x < 0, tail, 1 - tail)


def floor(x: Value) -> Value:
    if target().architecture != "x86_64" or target().has("sse4.1"):
        return intrinsic("floor", x)
    # Adding this value rounds any smaller magnitude to an integer.
    whole_from = 2.0 ** _MANTISSA_BITS[x.dtype.bits]
    nearest = intrinsic("copysign", abs(x) + whole_from - whole_from, x)
    return select(abs(x) < whole_from, select(nearest > x, nearest - 1, nearest), x)


def log(x: Value) -> Value:
    bits = x.dtype.bits
    mantissa_bits, integer = _MANTISSA_BITS[bits], SIGNED_OF_BITS[bits]
    is_subnormal = x < 2.0 ** (1 - _BIAS[bits])
    pattern = select(is_subnormal, x * 2.0**mantissa_bits, x).view(integer)
    # x = 2^n m, with m between sqrt(1/2) and sqrt(2); log(m) = 2 atanh((m - 1) / (m + 1)).
    exponent = (pattern - constant(math.sqrt(0.5), x.dtype).view(integer)) >> mantissa_bits
    m = (pattern - (exponent << mantissa_bits)).view(x.dtype)
    n = exponent.to(x.dtype) - select(is_subnormal, constant(mantissa_bits, x.dtype), 0)
    s = (m - 1) / (m + 1)
    series = [2 / (2 * term + 3) for term in range(4 if x.dtype is float32 else 10)]
    small = fma(s * s * s, polynomial(s * s, series), n * _LN2[bits][1])
    result = fma(n, _LN2[bits][0], fma(s, 2, small))
    result = select(x < math.inf, result, x)
    return select(x > 0, result, select(x.equals(0), constant(-math.inf, x.dtype), math.nan))
