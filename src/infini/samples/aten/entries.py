"""The particular arguments that derived operators need.

Values keep away from where a right kernel's rounding could decide the result: poles, ties and the
edges of bins.
"""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch

from infini.backends.aten.derived.exceptions import words_of
from infini.backends.aten.derived.forms import forms_of
from infini.core.contract import Arguments
from infini.samples.aten.draws import SMALL, Draw
from infini.samples.aten.results import functional
from infini.samples.aten.usual import value_of

Entry = Callable[[Draw], Arguments]

_ENTRIES: list[tuple[frozenset[str], Entry]] = []


def entry(patterns: str) -> Callable[[Entry], None]:
    """Declares the arguments of the operators that match. Later entries override earlier ones."""
    return lambda make: _ENTRIES.append((words_of(patterns), make))


def given(patterns: str, make: Entry) -> None:
    entry(patterns)(make)


def particular_arguments(d: Draw) -> Arguments:
    arguments: Arguments = {}
    for patterns, make in _ENTRIES:
        if any(fnmatchcase(d.name, pattern) for pattern in patterns):
            arguments |= make(d)
    return arguments


def _each(names: str, make: Callable[[], Any]) -> Arguments:
    return {name: make() for name in names.split()}


def _domain(
    patterns: str, low: float, high: float, names: str = "input:tensor input:inout"
) -> None:
    given(patterns, lambda d: _each(names, lambda: d.between(low, high, *d.shape)))


def _with_gradient(d: Draw, arguments: Arguments) -> Arguments:
    """Adds what a backward operator takes from its forward one."""
    if "backward" not in d.name:
        return arguments
    forward = d.name.replace("_backward", "")
    signature = list(forms_of(forward))[-1]
    values = {p.name: value_of(d, p, arguments) for p in signature if p.type != "out"}
    results = functional(forward, values)
    found = {"indices": results[1]} if results[1:] else {}
    return {"grad_output": d.halves(*results[0].shape), **values, **arguments, **found}


# Pointwise operators.
_domain("{a,arc}{sin,cos,tanh} *erfinv special_*polynomial*", -0.9, 0.9, "input x:tensor")
_domain("tan", -1.3, 1.3)
_domain("*logit* special_ndtri", 0.05, 0.95)
_domain("acosh arccosh special_zeta *mvlgamma *multigammaln", 1.25, 4)
_domain("log log{2,10} sqrt rsqrt pow float_power *digamma special_{psi,entr} *gammaln", 0.1, 4)
_domain("lgamma *bessel_[yk]? *log1p igamma* special_gammainc*", 0.1, 4)
_domain("*xlog* special_zeta igamma* special_gammainc*", 0.5, 4, "other:tensor")
_domain("cumprod", 0.875, 1.125)
given("*mvlgamma *multigammaln", lambda d: {"input": d.between(1.25, 4, *d.shape), "p": 2})
given("special_*polynomial*", lambda d: {"n:tensor": d.ints(5, *d.shape).double()})
given("special_shifted_*", lambda d: {"x:tensor": d.fractions(*d.shape)})
given("ldexp", lambda d: {"other": d.ints(7, *d.shape).double() - 3})
given("polar", lambda d: {"abs": d.fractions(*d.shape)})
given("conj_physical", lambda d: {"input": d.complexes(*d.shape)} if d.growth else {})
given("clamp clip", lambda d: {"max:float": 0.625, "max:tensor": d.floats(*d.shape)})
given("where masked_*", lambda d: _each("mask condition", lambda: d.ints(2, *d.shape).bool()))
given("masked_fill index_fill", lambda d: {"value:tensor": d.floats()})
given(
    "log_sigmoid_backward",
    lambda d: {"input": (x := d.eighths(*d.shape)), "buffer": (-x.abs()).exp()},
)
given("sigmoid_backward tanh_backward", lambda d: {"output": d.fractions(*d.shape)})


@entry(
    "div divide floor_divide fmod remainder *round eq ne not_equal ge gt le lt greater* less* "
    "hardsigmoid_backward softplus* threshold* isin"
)
def _with_steps(d: Draw) -> Arguments:
    values = _each("input other:tensor elements", lambda: d.eighths(*d.shape))
    values["input"].view(-1)[0] = values["elements"].view(-1)[0] = 0.625  # The usual number.
    values["other:tensor"].view(-1)[::3] = values["input"].view(-1)[::3]
    if d.name == "hardsigmoid_backward":
        values["input"] *= 1.25
    tests = values["elements"].view(-1)[:2].clone()
    return {**values, "decimals": 0, "test_elements": tests, "assume_unique": False}


given("logit_backward", lambda d: {"input": (d.ints(16, *d.shape).double() + 0.5) / 16})
given(
    "hard{tanh,shrink}_backward softshrink_backward",
    lambda d: {"input": d.eighths(*d.shape) + 1 / 16},
)
given(
    "*round",
    lambda d: {} if d.is_flipped else {"decimals": 1, "input": d.eighths(*d.shape) + 1 / 128},
)


@entry("nonzero* logical_* heaviside sgn sign")
def _with_zeros(d: Draw) -> Arguments:
    values = _each("input other", lambda: d.floats(*d.shape) * d.ints(2, *d.shape))
    return {**values, "size": math.prod(d.shape) // 2, "fill_value": -1}


@entry("prod")
def _few_factors(d: Draw) -> Arguments:
    """Returns an input in which all but three factors along `dim` are 1 or -1, since a kernel may
    round each partial product to 16 bits."""
    values = d.signs(*d.shape)
    for place, factor in ((0, 0.75), (d.shape[d.dim] // 2, 2.5), (-1, 1.5)):
        values.select(d.dim, place).mul_(factor)
    return {"input": values}


@entry("all any")
def _nearly_all(d: Draw) -> Arguments:
    """Only the last element differs, so that just its row and column have another result."""
    values = d.floats(*d.shape)
    is_last = torch.arange(values.numel(), device="cpu").view(d.shape) == values.numel() - 1
    return {"input": values * (is_last if d.name == "any" else ~is_last)}


given(
    "nan_to_num is{neg,pos}inf",
    lambda d: {"input": d.sprinkled(d.floats(*d.shape), math.nan, math.inf, -math.inf)},
)
given("nan_to_num", lambda d: {"posinf": 8.0, "neginf": -4.0})
given("fmax fmin nansum nanmean", lambda d: {"input": d.sprinkled(d.floats(*d.shape), math.nan, 1)})
given(
    "bitwise_* gcd lcm",
    lambda d: {
        "input": d.ints(100, *d.shape),
        "other:tensor": d.ints(8, *d.shape),
        "other:float": 3,
    },
)

# Orders and counts.
given(
    "{,arg,cum}{max,min} argsort sort topk kthvalue median",
    lambda d: {"input": d.distinct(*d.shape), "sorted": True},
)
given("nanmedian", lambda d: {"input": d.sprinkled(d.distinct(*d.shape), math.nan)})
given("nanquantile", lambda d: {"input": d.sprinkled(d.floats(*d.shape), math.nan, 1)})
given("*quantile", lambda d: {"q:tensor": (d.ints(15, 2).double() + 1) / 16})
given("histc", lambda d: {"input": d.eighths(*d.shape), "bins": 4, "min:float": -2.0, "max": 2.0})
given(
    "histogram", lambda d: {"input": d.eighths(*d.shape), "weight": d.maybe(d.fractions(*d.shape))}
)
given(
    "histogram",
    lambda d: {
        "bins:int": 4,
        "bins": torch.tensor([-2, 0.25, 2], dtype=torch.float64, device="cpu"),
    },
)
given("histogram", lambda d: {"range": [-2.0, 2.0]})
given("bucketize", lambda d: {"input": d.eighths(*d.shape), "boundaries": d.eighths(9).sort()[0]})


@entry("mode")
def _with_a_majority(d: Draw) -> Arguments:
    values = d.distinct(*d.shape).movedim(d.dim, 0)
    values[len(values) // 3 :] = values[-1].clone()
    return {"input": values.movedim(0, d.dim)}


@entry("searchsorted")
def _searchsorted(d: Draw) -> Arguments:
    row = d.eighths(9)
    return {
        "input:tensor": d.eighths(*d.shape),
        "sorted_sequence": row.sort()[0] if d.is_flipped else row,
        "sorter": d.maybe(row.argsort()),
        "side": d.maybe("right"),
    }


# Random operators. Their judges need many draws.
def _many(d: Draw) -> tuple[int, int]:
    return (3, 4) if d.shape == SMALL.shape else (127, 131)


given("bernoulli", lambda d: {"input": d.sprinkled(d.fractions(*_many(d)) ** 3, 0, 1, 0.25)})
given("random", lambda d: {"input": d.floats(*_many(d)), "from": 3, "to": 50})
given("normal", lambda d: {"mean": d.floats(*_many(d)), "std:tensor": d.between(1, 4, *_many(d))})
given("rrelu_with_noise", lambda d: _each("input noise", lambda: d.floats(*_many(d))))
given("multinomial", lambda d: {"input": d.fractions(3 + 4096 * d.growth, 4).sort()[0] ** 2})
given("multinomial", lambda d: {"num_samples": 3})

# Movement.
given("linspace logspace", lambda d: {"start": d.eighths(), "end:tensor": d.eighths()})
given("linspace logspace", lambda d: {"steps": d.columns + 1})
given("set", lambda d: {"storage_offset": 1, "size": [2, 3], "stride": [4, 1]})
given("narrow_copy", lambda d: {"length": 2})
given("internal_chunk_cat", lambda d: {"num_chunks": 2})
given(
    "internal_convert_indices_from_coo_to_csr",
    lambda d: {"input": torch.tensor([0, 0, 2, 3], device="cpu")},
)
given("internal_convert_indices_from_coo_to_csr", lambda d: {"size": 5})
given(
    "internal_convert_indices_from_csr_to_coo",
    lambda d: {
        "crow_indices": torch.tensor([0, 2, 2, 3], device="cpu"),
        "col_indices": d.ints(4, 3),
    },
)
given("glu*", lambda d: {"input": d.floats(d.rows + d.rows % 2, d.columns + d.columns % 2)})


@entry("glu_backward")
def _glu_backward(d: Draw) -> Arguments:
    return {
        "grad_output": d.floats(*[(n + 1) // 2 * (2 - (a == d.dim)) for a, n in enumerate(d.shape)])
    }


@entry("gather scatter* take* index*")
def _indexing(d: Draw) -> Arguments:
    size = d.shape[d.dim]
    if d.name == "index":
        mask = torch.arange(d.rows, device="cpu") % 3 != 1
        return {"indices": [mask] if d.is_flipped else [None, d.ints(size, 2, 5)]}
    if d.name.startswith("index"):
        index = d.order_of(size)[: size // 2]
        source = d.floats(*d.shape).narrow(d.dim, 0, len(index))
        return {"index": index, "source": source.contiguous(), "reduce": "amax"}
    index = d.ints(math.prod(d.shape) if d.name == "take" else size, *d.shape)
    if d.name == "scatter":  # Which of two values for one place is kept is not defined.
        index = d.distinct(*d.shape).argsort(d.dim).narrow(d.dim, 0, size - 1).contiguous()
    return {"index": index, "indices": index, "reduce": "add" if d.name == "scatter" else "amax"}


@entry("*fft_*")
def _fft(d: Draw) -> Arguments:
    is_real = any(kind in d.name for kind in ("_rfft", "_ihfft", "_r2c"))
    input = d.floats(*d.shape) if is_real else d.complexes(*d.shape)
    sizes = {"n": d.maybe(d.columns + 2), "s": d.maybe([d.rows + 1, d.columns + 2])}
    axes = [0, 1] if d.name[-1] in "2n" else [d.dim]
    if any(kind in d.name for kind in ("_irfft", "_hfft", "_c2r")):
        # Libraries differ on a spectrum that no real signal has.
        shape = [2 * n - 2 if axis == axes[-1] else n for axis, n in enumerate(d.shape)]
        input = torch.fft.rfftn(d.floats(*shape), dim=axes).contiguous()
        sizes = {"n": d.maybe(shape[d.dim]), "s": d.maybe(shape), "last_dim_size": shape[d.dim]}
    return {"input": input, "dim:int": d.dim, "dim:[int]": axes, **sizes}


# Products.
given("mm addmm internal_addmm_activation", lambda d: {"mat2": d.floats(d.columns, d.columns)})
given("linalg_matmul", lambda d: {"other": d.floats(2, d.columns, 5)})
given("bmm", lambda d: {"input": d.floats(2, *d.shape), "mat2": d.floats(2, d.columns, 5)})
given("addbmm baddbmm", lambda d: {"batch1": d.halves(2, d.rows, 5)})
given("addbmm baddbmm", lambda d: {"batch2": d.halves(2, 5, d.columns)})
given("addbmm", lambda d: {"input": d.halves(*d.shape), "alpha": 0.5, "beta": 2.0})
given("mv addmv", lambda d: {"vec": d.floats(d.columns)})
given("addmv", lambda d: {"input": d.floats(d.rows)})
given("addr", lambda d: {"vec1": d.floats(d.rows), "vec2": d.floats(d.columns)})
given("dot vdot ger outer", lambda d: _each("input tensor other vec2", lambda: d.floats(d.columns)))
given("kron", lambda d: {"other": d.floats(3, 4)})
given("*cross", lambda d: {**_each("input other", lambda: d.floats(d.columns, 3)), "dim": 1})
given("tensordot", lambda d: {"b": d.floats(d.columns, 2), "dims:[[int]]": [[1], [0]]})
given("tensordot", lambda d: {"dims_self": [0], "dims_other": [0]})
given("internal_compute_linear_combination", lambda d: {"coefficients": d.halves(2, d.rows)})
given("internal_compute_linear_combination", lambda d: {"input": d.halves(*d.shape)})
given("internal_compute_linear_combination", lambda d: {"out": d.halves(2, d.columns)})


@entry("chain_matmul linalg_multi_dot")
def _chain(d: Draw) -> Arguments:
    matrices = [d.fractions(2, d.rows), d.fractions(*d.shape), d.fractions(d.columns, 5)]
    return {"matrices": matrices, "tensors": matrices}


@entry("internal_{int,scaled}_mm")
def _narrow_product(d: Draw) -> Arguments:
    """Returns an 8-bit product's arguments, with sizes in multiples of 16 as accelerators need."""
    shapes = {"input": (32, 16 * d.order), "mat2": (48, 16 * d.order)}
    dtype = torch.int8 if d.name == "internal_int_mm" else torch.float8_e4m3fn
    input, mat2 = ((8 * d.floats(*shape)).to(dtype) for shape in shapes.values())
    scales = _each("scale_a scale_b", lambda: d.fractions().float())
    absent = dict.fromkeys(("bias", "scale_result"))
    settings = {"out_dtype": torch.float32, "use_fast_accum": False}
    return {"input": input, "mat2": mat2.T, **scales, **absent, **settings}


@entry(
    "*cholesky* *det *inverse *qr* *svd* *matrix_* lu_* *solve* *linalg_eig* linalg_inv* linalg_l* "
    "linalg_cond linalg_pinv linalg_tensorinv linalg_householder_product"
)
def _linear_algebra(d: Draw) -> Arguments:
    # The internal operators factor a matrix or its transpose, whichever spares them a copy.
    needs = ("cholesky", "eigh", "eigvalsh", "ldl", "triangular", "rank", "pinv", "internal_")
    matrix = d.matrices(is_definite=any(word in d.name for word in needs) and "svd" not in d.name)
    factor, pivots = (torch.linalg.ldl_factor if "ldl" in d.name else torch.linalg.lu_factor)(
        matrix
    )
    reflectors, tau = torch.geqrf(matrix)
    arguments = {
        **dict.fromkeys(("input", "A"), matrix),
        **_each("B b input3", lambda: d.floats(*matrix.shape)),
        **dict.fromkeys(("LU", "LU_data", "LD"), factor.contiguous()),
        **dict.fromkeys(("pivots", "LU_pivots"), pivots),
        **_each("atol:tensor tol:tensor", lambda: matrix.new_tensor([0.5, 1.125])),
        **_each("rtol:tensor rcond:tensor", lambda: matrix.new_tensor([0.125, 0.375])),
        **dict.fromkeys(("tau", "input2"), tau),
        **dict.fromkeys(("compute_v", "compute_uv", "pivot", "unpack_data", "unpack_pivots"), True),
        "dim": [1, 2],
        "mode": "reduced",
        "n": 3,
    }
    if d.name in ("orgqr", "ormqr", "linalg_householder_product"):
        arguments["input"] = reflectors.contiguous()
    elif d.name.startswith("cholesky_"):
        root = torch.linalg.cholesky(matrix, upper=not d.is_flipped).contiguous()
        arguments["input2" if "solve" in d.name else "input"] = root
    elif d.name.startswith("linalg_tensor"):
        arguments |= {"input": matrix[0], "ind": 1, "other": d.floats(d.order)}
    elif d.name == "linalg_lstsq":
        tall = torch.cat([matrix[0], d.floats(1, d.order)])
        arguments |= {"input": tall, "b": d.floats(len(tall), 2), "driver": "gels"}
        arguments |= {} if d.is_flipped else {"driver": "gelsd", "rcond": 1e-6}
    return arguments


given("linalg_cond *norm", lambda d: {"ord:str": "fro", "p:str": "fro", "ord": 2, "p": 2})
given("linalg_norm nuclear_norm", lambda d: {"dim": [0, 1]})


# Layers.
@entry("*batch_norm*")
def _batch_norm(d: Draw) -> Arguments:
    return {
        "input": d.floats(2, 3, d.columns),
        **_each("weight bias", lambda: d.maybe(d.floats(3))),
        **_each("running_mean running_var mean invstd", lambda: d.fractions(3)),
        **({"training": True} if "legit" in d.name else {}),
    }


@entry("*pool?d*")
def _pool(d: Draw) -> Arguments:
    axes, shape = d.axes, d.image()
    arguments = {
        "input": d.distinct(*shape) if "max" in d.name else d.halves(*shape),
        "output_size": [3, 2, 4][:axes],
        "kernel_size": [3, 2, 2][:axes],
        "stride": [2] * axes,
        "padding": [1] * axes,
        "dilation": [1] * axes,
        "random_samples": (d.ints(2, 2, 3, axes).double() * 20 + 5) / 32,
        "divisor_override": None,
    }
    if "unpool" in d.name:
        pool = f"max_pool{axes}d_with_indices"
        window = {"kernel_size": [2] * axes, "padding": [0] * axes}
        input, indices = functional(pool, {"input": arguments["input"], **window})
        arguments |= {"input": input, "indices": indices, "output_size": list(shape[2:]), **window}
    return _with_gradient(d, arguments)


@entry("*_pad?d*")
def _pad(d: Draw) -> Arguments:
    padding = [1, 2, 3, 0, 2, 1][: 2 * d.axes]
    return _with_gradient(d, {"input": d.floats(*d.image()), "padding": padding})


@entry("*upsample*")
def _upsample(d: Draw) -> Arguments:
    """With a power of two for each output size, no source position is rounded across a pixel."""
    shape = d.image()
    sizes = {"input_size": list(shape), "output_size": [16, 4, 8][: d.axes]}
    scales = dict.fromkeys(("scales", "scales_d", "scales_h", "scales_w"))
    return _with_gradient(d, {"input": d.floats(*shape), **sizes, **scales})


@entry("*conv?d* *conv_* cudnn_convolution")
def _convolution(d: Draw) -> Arguments:
    axes, shape = d.axes, d.image()
    channels = (3, 4) if "transpose" in d.name else (6, 1) if "depthwise" in d.name else (4, 3)
    return {
        "input": d.halves(*shape),
        "weight": d.floats(*channels, *[2] * axes),
        "bias": d.maybe(d.floats(max(channels))),
        "grad_output": d.halves(2, 4, *[size // 2 + 1 for size in shape[2:]]),
        "allow_tf32": False,
        **_each("kernel_size stride", lambda: [2] * axes),
        **_each("padding dilation output_padding", lambda: [1] * axes),
    }


@entry("im2col col2im")
def _columns(d: Draw) -> Arguments:
    height, width = 4, 5 + d.growth
    shape = (3, height, width) if d.name == "im2col" else (12, (height - 1) * (width - 1))
    return {
        "input": d.floats(2, *shape),
        "output_size": [height, width],
        "kernel_size": [2, 2],
        "padding": [0, 0],
        **_each("stride dilation", lambda: [1, 1]),
    }


@entry("*_loss* binary_cross_entropy*")
def _loss(d: Draw) -> Arguments:
    rows, classes = losses = d.shape
    arguments: Arguments = {"total_weight": d.fractions(), "p": 2, "weight": None}
    if d.name.startswith("binary"):
        arguments |= _each("input target", lambda: d.fractions(*d.shape))
        arguments["weight"] = d.maybe(d.fractions(*d.shape))
    elif d.name.startswith(("nll", "multi_")):
        losses = (rows, 2, 5) if "2d" in d.name else (rows,)
        target = d.ints(classes, *losses)
        target.view(-1)[:3] = torch.tensor(
            [3, 0, 2], device="cpu"
        )  # The last is the one to ignore.
        input = -d.fractions(rows, classes, *losses[1:])
        arguments |= {"input": input, "target": target, "weight": d.maybe(d.fractions(classes))}
    elif d.name.startswith("multilabel"):
        losses, input = (rows,), d.eighths(*d.shape) * 0.75
        target = d.distinct(*d.shape).argsort()
        target[torch.arange(rows, device="cpu"), torch.arange(rows, device="cpu") % 3 + 1] = -1
        forward = {"input": input, "target": target, "reduction": 1}
        is_target = functional("multilabel_margin_loss_forward", forward)[1]
        arguments |= {"input": input, "target": target, "is_target": is_target}
    return {**arguments, "grad_output": d.floats(*losses) if d.is_flipped else d.floats()}
