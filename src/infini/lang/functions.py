"""The functions of the language. Each works on every element, but for the four reductions."""

from infini.lang.values import Operand, Value, apply, floating, promoted
from infini.lang.values import where as where


def exp(x: Operand) -> Value:
    """On CPU, a result below twice the smallest normal number is 0."""
    return apply("exp", floating(x))


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return apply("log", floating(x))


def sqrt(x: Operand) -> Value:
    """The square root."""
    return apply("sqrt", floating(x))


def rsqrt(x: Operand) -> Value:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def sigmoid(x: Operand) -> Value:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-floating(x)))


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return apply("tanh", floating(x))


def erf(x: Operand) -> Value:
    """The error function."""
    return apply("erf", floating(x))


def normal_cdf(x: Operand) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2`, which is cheaper on CPU than `erf`."""
    return apply("normal_cdf", floating(x))


def floor(x: Operand) -> Value:
    """The greatest whole number that is not above `x`, in the dtype of `x`."""
    (value,) = promoted(x)
    return apply("floor", value) if value.dtype.is_float else value


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """`left * right + addend`, in one instruction and with one rounding where the chip has it."""
    x, y, z = promoted(left, right, addend)
    return apply("fma", x, y, z) if x.dtype.is_float else x * y + z


def maximum(first: Operand, second: Operand) -> Value:
    """The greater of the two, or NaN if either is."""
    x, y = promoted(first, second)
    return where((y > x) | (y != y), y, x)


def minimum(first: Operand, second: Operand) -> Value:
    """The lesser of the two, or NaN if either is."""
    x, y = promoted(first, second)
    return where((y < x) | (y != y), y, x)


def sum(x: Operand) -> Value:
    """The sum of a row, or in a full kernel of a span's elements, as a float."""
    return apply("sum", floating(x))


def mean(x: Operand) -> Value:
    """The mean of a row, or in a full kernel of a span's elements."""
    value = floating(x)
    return apply("sum", value) / apply("count", value)


def max(x: Operand) -> Value:
    """The greatest of a row, or in a full kernel of a span's elements, as a float. NaN wins."""
    return apply("max", floating(x))


def min(x: Operand) -> Value:
    """The least of a row, or in a full kernel of a span's elements, as a float. NaN wins."""
    return apply("min", floating(x))
