"""Elementwise and row-wise formulas, against Python and NumPy in float64."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
import torch

import infini
from infini import jit, lang
from infini.jit import targets
from tests.support.triton_targets import TARGETS, Driver, driving
from tests.support.triton_workers import SLOT, compiling, interpreted

EDGES = [-7.0, -2.5, -2.0, -1.0, -0.25, 0.25, 1.0, 2.0, 3.0, 7.0]
PAIRS = np.array(list(itertools.product(EDGES, EDGES))).T
ARITHMETIC = {
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "numbers on the left": lambda x, y: 2**x + 7 // y + 7 % y + 1 / y - (3 - x),
    "constant powers": lambda x, y: x**2 + x**-3 + y**7 + x**0 + abs(x) ** 0.5 + abs(y) ** -1.3,
    "comparisons": lambda x, y: (x > y) * x + (x == y) + 2 * (x != y) - ((x <= 1) & ~(y >= 2)) * y,
}
FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "floor": np.floor,
}


def check_arithmetic(name, **slot):
    function = ARITHMETIC[name]
    made = infini.operator(lambda x, y: function(x, y))
    with np.errstate(invalid="ignore"):
        expected = function(*PAIRS) if name != "comparisons" else compared(*PAIRS)
    np.testing.assert_allclose(made(*PAIRS.astype(np.float32), **slot), expected, rtol=3e-6)


def compared(x, y):
    return (x > y) * x + (x == y) + 2 * (x != y) - ((x <= 1) & (y < 2)) * y


def check_function(name, **slot):
    x = np.array([*EDGES, 0, 1e-3, 30.5, 2.0**60 * (name != "exp"), math.inf, -math.inf, math.nan])
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x)
    actual = infini.operator(lambda x: getattr(lang, name)(x))(x, **slot)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-300)


def check_conversions(**slot):
    @infini.operator
    def convert(x):
        whole = x.to(int)
        return (whole // 2 + whole % -3 + (whole >> 1) + (whole & 6)) + x.to(torch.bfloat16)

    x = np.float32([-7.9, -1.001, 0.3, 5.01, 300.7])
    whole, rounded = x.astype(int), x.astype(ml_dtypes.bfloat16).astype(np.float32)
    expected = (whole // 2 + whole % -3 + (whole >> 1) + (whole & 6)).astype(np.float32) + rounded
    assert convert(x, **slot).tolist() == expected.tolist()


def check_many_operands(**slot):
    @infini.operator
    def many(a, b, c, d, scale: float, shift=2, flip=False, mode="sum", extra=None):
        result = (a + b if mode == "sum" else a - b) * c * scale + d + shift
        return (-result if flip else result) + (0 if extra is None else extra)

    a, b, c, d = (np.random.default_rng(n).normal(size=(3, 70)) for n in range(4))
    b, c = b[0].astype(np.float32), c[:, :1].astype(np.float16)
    np.testing.assert_allclose(many(a, b, c, d, 0.1, **slot), (a + b) * c * 0.1 + d + 2, 1e-13)
    actual = many(a, b, c, d, 3, 0.5, True, "difference", a, **slot)
    np.testing.assert_allclose(actual, -((a - b) * c * 3 + d + 0.5) + a, 1e-13)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_is_pythons(name):
    check_arithmetic(name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    check_function(name)


def test_floor_on_the_oldest_processor():
    with jit.using_target(targets.host_targets()[-1]):
        check_function("floor")


def test_a_quotient_that_rounds_up_to_a_whole_number():
    made = infini.operator(lambda x, y: x // y + x % y)
    assert made(np.array([6.0]), np.array([math.inf])).tolist() == [6]
    if jit.current_target().name != "x86-64":  # That one has no fused multiply-add.
        assert made(np.array([1.0]), np.array([0.1])).tolist() == [1.0 // 0.1 + 1.0 % 0.1]


def test_conversions():
    check_conversions()


def test_many_operands_of_mixed_kinds():
    check_many_operands()


@interpreted
def test_the_same_source_runs_in_triton():
    for name in ARITHMETIC:
        check_arithmetic(name, implementation_index=SLOT)
    for name in FUNCTIONS:
        check_function(name, implementation_index=SLOT)
    check_conversions(implementation_index=SLOT)
    check_many_operands(implementation_index=SLOT)
    with pytest.raises(NotImplementedError, match="only on the CPU"):
        infini.operator(lambda x: lang.sum(x))(np.ones(3), implementation_index=SLOT)


def everything(x, y, scale=0.5):
    total = sum(getattr(lang, name)(x) for name in FUNCTIONS)
    total += sum(function(x, y) for function in ARITHMETIC.values())
    whole = y.to("int32")
    total += (whole // 3 << 1 | whole >> 2) ^ 5
    return lang.maximum(total.to("bfloat16"), lang.fma(x, scale, -math.inf))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@compiling
def test_every_primitive_compiles_for_a_gpu(target):
    from infini import conformance
    from infini.backends.triton import custom, formulas
    from infini.core import platforms
    from infini.dispatch import surface
    from infini.lang import vectors

    assert formulas._EXPRESSIONS.keys() >= {*vectors._EXACT, *vectors._WITH_FAST_MATH}
    contract, x = surface.contract_of(infini.operator(everything)), np.ones(64, np.float32)
    call = conformance.bound(contract, {"x": x, "y": x, "out": x.copy()})
    call.platform = platforms.PLATFORMS[TARGETS[target].platform]
    with driving(Driver(target)):
        (launch,) = custom.planner(contract.definition).program(call).launches
        assert launch.compile().asm["llir"]


@pytest.mark.on_device
def test_a_formula_on_each_device(platform):
    @infini.operator(reference=lambda x, gate, limit: x.clamp(max=limit) % 3 * gate.sigmoid())
    def gated(x, gate, limit=1.5):
        return lang.minimum(x, limit) % 3 * lang.sigmoid(gate)

    @infini.operator(reference=lambda x: x.softmax(-1))
    def softmax(x):
        return lang.exp(x) / lang.sum(lang.exp(x))

    x = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for made, inputs, expected in (
        (gated, (x, x[0]), x.clamp(max=1.5) % 3 * x[0].sigmoid()),
        (softmax, (x,), x.softmax(-1)),
    ):
        actual = made(*[each.float().to(platform.device_type) for each in inputs])
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=1e-6)


def test_maximum_and_minimum_keep_a_nan_on_either_side():
    x, y = np.array([[math.nan, 1, 2], [1, math.nan, 3]])
    for name in ("maximum", "minimum"):
        made = infini.operator(lambda x, y, name=name: getattr(lang, name)(x, y))
        np.testing.assert_array_equal(made(x, y), getattr(np, name)(x, y))


@infini.operator
def statistics(x):
    return lang.sum(lang.exp(x)) + lang.mean(x + 1) + lang.max(x - 9) + lang.min(x + 9)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_lanes_beyond_a_row_do_not_count(dtype):
    assert statistics(np.zeros((1, 3), dtype)).tolist() == [[3 + 1 - 9 + 9]]
    for width in range(1, 150, 7):
        x = np.random.default_rng(width).normal(size=(2, width)).astype(dtype)
        wide, out = x.astype(float), np.empty((2, 1), np.float32)
        statistics(x, out)
        expected = np.exp(wide).sum(1) + wide.mean(1) + 1 + wide.max(1) + wide.min(1)
        np.testing.assert_allclose(out[:, 0], expected, rtol=1e-5, atol=1e-5)


def test_reductions_of_an_empty_row_a_nan_and_a_long_row():
    total, largest = (infini.operator(lambda x, f=f: getattr(lang, f)(x)) for f in ("sum", "max"))
    assert total(np.ones((2, 0), np.float32)).tolist() == [[0], [0]]
    assert largest(np.ones((1, 0), np.float32)).tolist() == [[-math.inf]]
    assert np.isnan(largest(np.where(np.eye(90), math.nan, 1).astype(np.float32))).all()
    assert total(np.full(1 << 22, 0.1, np.float32))[0] == pytest.approx(0.1 * (1 << 22), 3e-6)


def test_a_power_of_zero_keeps_its_row():
    assert infini.operator(lambda x: lang.sum(x**0))(np.arange(5.0)).tolist() == [5]


def test_a_reduction_broadcasts_as_with_keepdims():
    @infini.operator
    def mixed(x, column, other):
        return (lang.sum(x * column) + lang.sum(column) + lang.mean(other)) * other

    draw = np.random.default_rng(0).normal
    x, column, other = draw(size=(4, 1, 21)), draw(size=(3, 1)), draw(size=50)
    expected = ((x * column).sum(-1, keepdims=True) + column + other.mean()) * other
    np.testing.assert_allclose(mixed(x, column, other), expected, rtol=1e-12)
    with pytest.raises(ValueError, match=r"`column` needs a shape that broadcasts with `x`"):
        mixed(x, other, other)


def test_a_row_may_be_overwritten_or_shifted():
    @infini.operator
    def softmax(x):
        powers = lang.exp(x - lang.max(x))
        return powers / lang.sum(powers)

    x = torch.randn(9, 101, generator=torch.Generator().manual_seed(1))
    for source, out in ((slice(8), slice(8)), (slice(8), slice(1, 9))):
        expected = x[source].double().softmax(-1)
        softmax(x[source], x[out])
        torch.testing.assert_close(x[out].double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "cannot branch"),
        (lambda x: max(x, 0), "lang.maximum"),
        (lambda x: math.exp(x), "functions of `infini.lang`"),
        (lambda x: torch.sigmoid(x), "functions of `infini.lang`"),
        (lambda x: x > 0 & x, "parentheses"),
        (lambda x: x * np.ones(3), "got an object of type ndarray"),
        (lambda x: x.to("float24"), "got 'float24'"),
        (lambda x: lang.Sum(), "for a full kernel"),
        (lambda x: x.to(int) ** x.to(int), "Python number"),
    ],
)
def test_a_mistake_shows_its_line(formula, message):
    with pytest.raises(lang.TraceError, match=f"(?s){message}.*test_formulas.py.*lambda x"):
        infini.operator(formula)(np.ones(3))


def test_values_exist_only_while_their_function_is_traced():
    kept = []
    keeping = infini.operator(lambda x: (kept.append(x), kept[0] + x)[1])
    assert keeping(np.ones(1)).tolist() == [2]
    with pytest.raises(lang.TraceError, match="another call"):
        keeping(np.ones(1, np.float32))
    with pytest.raises(lang.TraceError, match="only within"):
        lang.exp(1.0)
