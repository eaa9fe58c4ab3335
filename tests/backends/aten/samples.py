"""Valid arguments for every overload of every derived operator, and what torch makes of them."""

import fnmatch

import torch
import torch.nn.functional as F

from infini.backends import REGISTRY
from infini.backends.aten import derived

aten = torch.ops.aten

NEED_A_GPU = {"batch_norm_elemt", "cudnn_convolution", "internal_conv_depthwise2d"}
NEED_ANOTHER_LAYOUT = {"hspmm", "mkldnn_adaptive_avg_pool2d", "sparse_sampled_addmm", "sspaddmm"}
RUNNABLE = sorted(derived.names() - NEED_A_GPU - NEED_ANOTHER_LAYOUT)


def floats(*shape):
    return torch.rand(shape) * 0.8 + 0.1


def ints(limit, *shape):
    return torch.randint(limit, shape)


def complexes(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def definite():
    root = floats(2, 4, 4)
    return root @ root.mT + torch.eye(4)


def spatial_axes(name):
    return next(n for n in (1, 2, 3) if f"{n}d" in name)


def image(name):
    return floats(2, 3, *(6, 7, 8)[: spatial_axes(name)])


# A parameter takes the first value found: under `name:type` and then `name` in its operator's
# entry, then likewise in USUAL, then under its type.
USUAL = {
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
    "input_dtype": torch.float32,
    "min:float": 0.25,
    "min_val": 0.25,
    "lower": 0.25,
    "k": 2,
    "n:float": 3.0,
    "eps": 0.125,
    "int": 1,
    "float": 0.625,
    "bool": True,
}
ENTRIES = []


def entry(patterns):
    """Declares the arguments of the operators that match. Later entries override earlier ones."""
    return lambda make: ENTRIES.append((patterns.split(), make))


def given(patterns, make):
    entry(patterns)(lambda name: make())


def _with_gradient(name, arguments):
    """Adds what the backward operator `name` takes from its forward one."""
    if "backward" not in name:
        return arguments
    forward = name.replace("_backward", "")
    signature = REGISTRY.contract(forward).signatures[-1]
    inputs = {p.name: _value(p, arguments) for p in signature if p.type != "out"}
    results = _functional(forward, inputs)
    if len(results) == 2:
        arguments["indices"] = arguments["is_target"] = results[1]
    return {"grad_output": torch.rand_like(results[0]), **inputs, **arguments}


given("acosh arccosh *mvlgamma *multigammaln", lambda: {"input": floats(3, 4) + 1})
given("float_power", lambda: {"input": floats(3, 4).double()})
given("special_zeta", lambda: {"input": floats(3, 4) + 1})
given("special_*polynomial*", lambda: {"n:tensor": ints(5, 3, 4).float()})
given(
    "bitwise_* gcd lcm",
    lambda: {"input": ints(50, 3, 4), "other:tensor": ints(5, 3, 4), "other:float": 3},
)
given("nonzero* all any logical_*", lambda: {"input": ints(2, 3, 4).float(), "size": 5})
given("isin", lambda: {"elements": ints(4, 3, 4), "test_elements": ints(4, 2), "test_element": 2})
given("isin", lambda: {"assume_unique": False})
given("where masked_*", lambda: dict.fromkeys(("mask", "condition"), ints(2, 3, 4).bool()))
given("masked_fill index_fill", lambda: {"value:tensor": floats()})
given("linspace logspace", lambda: {"start": floats(), "end:tensor": floats(), "steps": 5})
given("random", lambda: {"from": 3, "to": 50})
given("set", lambda: {"storage_offset": 1, "size": [2, 3], "stride": [4, 1]})
given("*quantile", lambda: {"q:tensor": floats(2)})
given("narrow_copy", lambda: {"length": 2})
given("multinomial", lambda: {"num_samples": 3})
given("histc", lambda: {"bins": 4})
given("histogram", lambda: {"bins:int": 4, "bins": torch.tensor([0, 0.3, 1]), "range": [0, 1.0]})
given("bucketize", lambda: {"boundaries": floats(5).sort().values})
given("searchsorted", lambda: {"sorted_sequence": (row := floats(5)), "sorter": row.argsort()})
given("searchsorted", lambda: {"side": "right"})
given("glu_backward", lambda: {"grad_output": floats(3, 2)})
given("rrelu_with_noise", lambda: {"input": floats(3, 4) - 0.5})
given("internal_chunk_cat", lambda: {"num_chunks": 2})
given("internal_convert_indices_from_coo_to_csr", lambda: {"input": torch.tensor([0, 0, 2, 3])})
given("internal_convert_indices_from_coo_to_csr", lambda: {"size": 5})
given(
    "internal_convert_indices_from_csr_to_coo",
    lambda: {"crow_indices": torch.tensor([0, 2, 2, 3]), "col_indices": ints(4, 3)},
)

given("gather scatter* take*", lambda: dict.fromkeys(("index", "indices"), ints(4, 3, 4)))
given("index_*", lambda: {"index": torch.tensor([3, 0]), "source": floats(3, 2)})
given("scatter", lambda: {"reduce": "add"})
given("scatter_reduce index_reduce", lambda: {"reduce": "amax"})
given("index", lambda: {"indices": [None, ints(4, 2, 5)]})

given("fft_*", lambda: {"input": complexes(3, 4), "n": 6, "s": [4, 6], "dim:[int]": [0, 1]})
given("fft_rfft* fft_ihfft*", lambda: {"input": floats(3, 4)})
given("internal_fft_c2?", lambda: {"input": complexes(3, 4), "last_dim_size": 6})

given("mm addmm *matmul internal_addmm_activation", lambda: {"mat2": floats(4, 4)})
given("linalg_matmul", lambda: {"other": floats(2, 4, 5)})
given("bmm", lambda: {"input": floats(2, 3, 4), "mat2": floats(2, 4, 5)})
given("addbmm baddbmm", lambda: {"batch1": floats(2, 3, 5), "batch2": floats(2, 5, 4)})
given("mv addmv", lambda: {"vec": floats(4)})
given("addmv", lambda: {"input": floats(3)})
given("addr", lambda: {"vec1": floats(3), "vec2": floats(4)})
given("dot vdot ger outer", lambda: {n: floats(4) for n in ("input", "tensor", "other", "vec2")})
given("*cross", lambda: {"input": floats(4, 3), "other": floats(4, 3)})
given("chain_matmul", lambda: {"matrices": [floats(2, 3), floats(3, 4), floats(4, 5)]})
given("linalg_multi_dot", lambda: {"tensors": [floats(2, 3), floats(3, 4), floats(4, 5)]})
given("tensordot", lambda: {"b": floats(4, 2), "dims:[[int]]": [[1], [0]]})
given("tensordot", lambda: {"dims_self": [0], "dims_other": [0]})
given("internal_compute_linear_combination", lambda: {"coefficients": floats(2, 3)})
given("internal_compute_linear_combination", lambda: {"out": floats(2, 4)})
given("internal_int_mm", lambda: {"input": ints(9, 3, 4).char(), "mat2": ints(9, 4, 5).char()})
given(
    "internal_scaled_mm",
    lambda: {
        "input": floats(16, 32).to(torch.float8_e4m3fn),
        "mat2": floats(48, 32).to(torch.float8_e4m3fn).T,
        "scale_a": floats(),
        "scale_b": floats(),
        "bias": None,
        "scale_result": None,
        "out_dtype": torch.float32,
    },
)


@entry(
    "*cholesky* *det *inverse *qr* *svd* *matrix_* lu_* *solve* *linalg_eig* linalg_inv* linalg_l* "
    "linalg_cond linalg_pinv linalg_householder_product"
)
def _(name):
    matrix = definite()
    lu, pivots = torch.linalg.lu_factor(matrix)
    return {
        **dict.fromkeys(("input", "A", "input2"), matrix),
        **dict.fromkeys(("B", "b", "input3"), floats(2, 4, 4)),
        **dict.fromkeys(("LU", "LU_data"), lu),
        **dict.fromkeys(("pivots", "LU_pivots"), pivots),
        **dict.fromkeys(("atol:tensor", "rtol:tensor", "tol:tensor", "rcond:tensor"), floats(2)),
        "tau": floats(2, 3),
        "dim": [1, 2],
        "mode": "reduced",
        "n": 3,
    }


given("orgqr ormqr", lambda: {"input2": floats(2, 4)})
given(
    "linalg_ldl_solve",
    lambda: dict(zip(("LD", "pivots"), torch.linalg.ldl_factor(definite()), strict=True)),
)
given("linalg_lstsq", lambda: {"input": floats(5, 3), "b": floats(5, 2), "driver": "gelsd"})
given("linalg_lstsq", lambda: {"rcond": 1e-6})
given("linalg_tensor*", lambda: {"input": definite()[0], "other": floats(4)})
given("linalg_cond *norm", lambda: {"ord:str": "fro", "p:str": "fro", "ord": 2, "p": 2})
given("linalg_norm nuclear_norm", lambda: {"dim": [0, 1]})


@entry("*batch_norm*")
def _(name):
    channels = ("weight", "bias", "running_mean", "running_var", "mean", "invstd")
    return {"input": floats(2, 3, 4), **{name: floats(3) for name in channels}}


@entry("*pool?d*")
def _(name):
    axes = spatial_axes(name)
    arguments = {
        "input": image(name),
        "output_size": [3, 2, 4][:axes],
        "kernel_size": [3, 2, 2][:axes],
        "stride": [2] * axes,
        "padding": [1] * axes,
        "dilation": [1] * axes,
        "random_samples": floats(2, 3, axes),
        "divisor_override": None,
    }
    if "unpool" in name:
        pool = F.max_pool2d if axes == 2 else F.max_pool3d
        input, indices = pool(arguments["input"], 2, return_indices=True)
        window = {"kernel_size": [2] * axes, "padding": [0] * axes}
        arguments |= {"input": input, "indices": indices, "output_size": [6, 7, 8][:axes], **window}
    return _with_gradient(name, arguments)


@entry("*_pad?d*")
def _(name):
    padding = [1, 2, 3, 0, 2, 1][: 2 * spatial_axes(name)]
    return _with_gradient(name, {"input": image(name), "padding": padding})


@entry("*upsample*")
def _(name):
    input = image(name)
    sizes = {"input_size": list(input.shape), "output_size": [9, 5, 10][: spatial_axes(name)]}
    scales = dict.fromkeys(("scales", "scales_d", "scales_h", "scales_w"))
    return _with_gradient(name, {"input": input, **sizes, **scales})


given("cudnn_convolution", lambda: {name: [1, 1] for name in ("padding", "stride", "dilation")})


@entry("*conv?d* *conv_*")
def _(name):
    axes = spatial_axes(name)
    return {
        "input": image(name),
        "weight": floats(*((3, 4) if "transpose" in name else (4, 3)), *[2] * axes),
        "bias": floats(4),
        "grad_output": floats(2, 4, 4, 4),
        **{name: [2] * axes for name in ("kernel_size", "stride")},
        **{name: [1] * axes for name in ("padding", "dilation", "output_padding")},
    }


@entry("im2col col2im")
def _(name):
    return {
        "input": floats(2, 3, 4, 5) if name == "im2col" else floats(2, 12, 12),
        "output_size": [4, 5],
        "kernel_size": [2, 2],
        "padding": [0, 0],
        **{name: [1, 1] for name in ("stride", "dilation")},
    }


@entry("*_loss* binary_cross_entropy*")
def _(name):
    arguments = {"grad_output": floats(), "total_weight": floats(), "p": 2}
    if name.startswith(("mse", "huber")):
        arguments["weight"] = None
    elif name.startswith("nll_loss2d"):
        arguments |= {"input": floats(3, 4, 2, 5), "target": ints(4, 3, 2, 5), "weight": floats(4)}
    elif name.startswith(("nll", "multi_")):
        arguments |= {"target": torch.tensor([3, 0, 2]), "weight": floats(4)}
    elif name.startswith("multilabel"):
        target = torch.tensor([[3, 0, -1, 1], [1, 2, 3, 0], [-1, 0, 0, 0]])
        is_target = aten.multilabel_margin_loss_forward(floats(3, 4), target, 1)[1]
        arguments |= {"target": target, "is_target": is_target}
    return arguments


def _value(parameter, arguments):
    for table in (arguments, USUAL):
        for key in (f"{parameter.name}:{parameter.type}", parameter.name):
            if key in table:
                return table[key]
    if parameter.type == "[T]":
        return [floats(3, 4), floats(3, 4)]
    return floats(3, 4) if parameter.type in ("tensor", "inout") else USUAL[parameter.type]


def inputs(name, signature):
    """A value for each parameter that is not only an output."""
    torch.manual_seed(0)
    arguments = {}
    for patterns, make in ENTRIES:
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            arguments |= make(name)
    return {p.name: _value(p, arguments) for p in signature if p.type != "out"}


def copied(value):
    if isinstance(value, dict):
        return {name: copied(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _functional(name, arguments):
    """torch's own overload resolution picks the functional overload, by the keywords."""
    packet = getattr(aten, name.replace("internal_", "_"))
    renamed = {"self" if key == "input" else key: value for key, value in arguments.items()}
    try:
        results = packet(**renamed)
    except RuntimeError:  # Some schemas say `input`.
        results = packet(**arguments)
    return list(results) if isinstance(results, tuple) else [results]


def _counterpart(name, arguments):
    """For the overloads that have no functional one of the same name and parameters."""
    if isinstance(arguments.get("reduction"), str) or ("unpool" in name and len(arguments) == 6):
        return getattr(F, name)
    if name == "set" and "size" in arguments:
        return lambda input, source, **view: source.as_strided(**view)
    if name == "adaptive_avg_pool3d_backward":
        return lambda grad_output, input: aten._adaptive_avg_pool3d_backward(grad_output, input)
    return torch.tensordot if name == "tensordot" and "dims" in arguments else None


def expected(name, signature, arguments):
    """The values of every tensor that the call writes, by name."""
    arguments = copied(arguments)
    outputs = [p.name for p in signature if p.type == "out"]
    updated = {p.name: arguments[p.name] for p in signature if p.type == "inout"}
    torch.manual_seed(1)
    if function := _counterpart(name, arguments):
        results = [function(**arguments)]
    elif name == "internal_compute_linear_combination":
        return {"out": arguments["out"] + arguments["coefficients"] @ arguments["input"]}
    elif name == "internal_slow_conv2d_backward":
        results = _functional(name, {**arguments, "output_mask": [True] * 3})
    else:
        results = _functional(name, arguments)
    if not outputs:
        return {"input": results[0].to(arguments["input"].dtype)}
    return {**updated, **dict(zip(outputs, results, strict=True))}


def overloads(name):
    """Each signature, its arguments in order with outputs that are not yet right, the results."""
    for signature in REGISTRY.contract(name).signatures:
        given = inputs(name, signature)
        results = expected(name, signature, given)
        outputs = {key: torch.full_like(value, 7).contiguous() for key, value in results.items()}
        yield signature, {p.name: {**outputs, **given}[p.name] for p in signature}, results
