"""The derived signatures are those of the C++ InfiniOps, and so is the surface around them."""

import inspect
import json
import pydoc
from pathlib import Path

import pytest
import torch

from infini import backends, ops
from infini.backends import REGISTRY
from infini.backends.aten import derived
from infini.backends.aten.derived.exceptions import words_of
from infini.core import signatures
from infini.dispatch.registry import Registry
from infini.dispatch.selection import Selection

LEGACY = "size_average: bool?, reduce: bool?, reduction: str"
WINDOW = "kernel_size: [int], stride: [int], padding: [int]"
UNPOOL = "kernel_size: [int], stride: [int]?, padding: [int], output_size: [int]?, out"
BINARY = "input, other, out | input, other: float, out"

# All the overloads of these operators. They cover each rule, and each exception to the rules.
EXPECTED = {
    "abs": "input, out",
    "where": """condition, input, other, out
        | condition, input, other: float, out | condition, input: float, other, out""",
    "index": "input, indices: [T?], out",
    "topk": "input, k: int, dim: int, largest: bool, sorted: bool, values, indices",
    "clamp": "input, min: float?, max: float?, out | input, min?, max?, out",
    "max": "input, out | input, other, out | input, dim: int, keepdim: bool, max, max_values",
    "std": """input, dim: [int]?, unbiased: bool, keepdim: bool, out
        | input, dim: [int]?, correction: float?, keepdim: bool, out""",
    "multinomial": "input, num_samples: int, replacement: bool, out",
    "linspace": "start, end, steps: int, out | start, end: float, steps: int, out",
    # In place
    """bitwise_{and,or,xor,left_shift,right_shift} copysign fmod remainder xlogy eq ne not_equal
        ge greater{,_equal} gt le less{,_equal} lt""": f"""{BINARY}
        | input, other | input, other: float""",
    "pow float_power": """input, exponent, out | input, exponent: float, out
        | input, exponent | input, exponent: float""",
    "lerp": """input, end, weight, out | input, end, weight: float, out
        | input, end, weight | input, end, weight: float""",
    "floor_divide multiply true_divide": f"{BINARY} | input, other",
    "div divide": f"""{BINARY} | input, other | input, other, rounding_mode: str?
        | input, other, rounding_mode: str?, out | input, other: float, rounding_mode: str?, out""",
    "sub subtract": """input, other, alpha: float, out | input, other: float, alpha: float, out
        | input, other, alpha: float""",
    "clamp_max": "input, max, out | input, max: float, out | input, max",
    "clamp_min": "input, min, out | input, min: float, out | input, min",
    "masked_fill": "input, mask, value: float, out | input, mask, value, out",
    "index_fill": "input, index, value: float, dim: int, out | input, index, value, dim: int, out",
    "random": "input, out | input, from: int, to: int?, out | input, to: int, out",
    "set": """input, out | input, source, out
        | input, source, storage_offset: int, size: [int], stride: [int], out""",
    # In the order of torch's Python functions
    "argsort": """input, dim: int, descending: bool, stable: bool, out
        | input, stable: bool, dim: int, descending: bool, out""",
    "elu": "input, alpha: float, out | input, alpha: float, scale: float, input_scale: float, out",
    "special_round": "input, out | input, decimals: int, out",
    "searchsorted": """
        sorted_sequence, input, sorter?, out_int32: bool, right: bool, side: str?, out
        | sorted_sequence, input: float, sorter?, out_int32: bool, right: bool, side: str?, out
        | sorted_sequence, input, out_int32: bool, right: bool, side: str?, sorter?, out
        | sorted_sequence, input: float, out_int32: bool, right: bool, side: str?, sorter?, out""",
    "tensordot": """a, b, dims: int, out | a, b, dims: [[int]], out
        | input, other, dims_self: [int], dims_other: [int], out""",
    "max_unpool2d": f"input, indices, {UNPOOL} | input, indices, output_size: [int], out",
    "max_unpool3d": f"""input, indices, {UNPOOL}
        | input, indices, output_size: [int], stride: [int], padding: [int], out""",
    "binary_cross_entropy": f"""input, target, weight?, {LEGACY}, out
        | input, target, weight?, reduction: int, out""",
    "mse_loss": f"input, target, weight?, {LEGACY}, out | input, target, reduction: int, out",
    "huber_loss": """input, target, weight?, reduction: str, delta: float, out
        | input, target, reduction: int, delta: float, out""",
    "smooth_l1_loss": f"""input, target, {LEGACY}, beta: float, out
        | input, target, reduction: int, beta: float, out""",
    "soft_margin_loss multilabel_margin_loss": f"""input, target, {LEGACY}, out
        | input, target, reduction: int, out""",
    "multi_margin_loss": f"""input, target, weight?, p: int, margin: float, {LEGACY}, out
        | input, target, p: float, margin: float, weight?, reduction: int, out""",
    "nll_loss": """input, target, weight?, reduction: int, ignore_index: int, out
        | input, target, weight?, size_average: bool?, ignore_index: int, reduce: bool?,
        reduction: str, out""",
    # With tensors ahead of attributes
    "gather": "input, index, dim: int, sparse_grad: bool, out",
    "index_select": "input, index, dim: int, out",
    "index_add": "input, index, source, dim: int, alpha: float, out",
    "index_copy": "input, index, source, dim: int, out",
    "index_reduce": "input, index, source, dim: int, reduce: str, include_self: bool, out",
    "scatter": """input, index, src, dim: int, out | input, index, src, dim: int, reduce: str, out
        | input, index, value: float, dim: int, out
        | input, index, value: float, dim: int, reduce: str, out""",
    "scatter_add": "input, index, src, dim: int, out",
    "scatter_reduce": "input, index, src, dim: int, reduce: str, include_self: bool, out",
    "diff": "input, prepend?, append?, n: int, dim: int, out",
    "histogram": """input, bins: int, weight?, range: [float]?, density: bool, hist, bin_edges
        | input, bins, weight?, density: bool, hist, bin_edges""",
    "rrelu_with_noise": "input, lower: float, upper: float, training: bool, out, noise",
    "elu_backward": """grad_output, self_or_result, alpha: float, scale: float, input_scale: float,
        is_result: bool, grad_input""",
    "fractional_max_pool{2,3}d": """input, random_samples, kernel_size: [int], output_size: [int],
        output, indices""",
    "fractional_max_pool{2,3}d_backward": """grad_output, input, indices, kernel_size: [int],
        output_size: [int], grad_input""",
    "max_pool{2,3}d_with_indices_backward": f"""grad_output, input, indices, {WINDOW},
        dilation: [int], ceil_mode: bool, grad_input""",
    "multi_margin_loss_backward": """grad_output, input, target, weight?, p: float, margin: float,
        reduction: int, grad_input""",
    "multilabel_margin_loss_backward": """grad_output, input, target, is_target, reduction: int,
        grad_input""",
    "nll_loss{,2d}_backward": """grad_output, input, target, weight?, total_weight, reduction: int,
        ignore_index: int, grad_input""",
    "slow_conv3d thnn_conv2d": f"input, weight, bias?, {WINDOW}, out",
    "slow_conv3d_forward internal_slow_conv2d_forward": f"input, weight, bias?, {WINDOW}, output",
    "slow_conv_transpose{2,3}d": f"""input, weight, bias?, {WINDOW}, output_padding: [int],
        dilation: [int], out""",
    "internal_conv_depthwise2d": f"input, weight, bias?, {WINDOW}, dilation: [int], out",
    # With overloads left out
    "mm bmm": "input, mat2, out",
    "addmm": "input, mat1, mat2, beta: float, alpha: float, out",
    "baddbmm": "input, batch1, batch2, beta: float, alpha: float, out",
    "sum": "input, dim: [int]?, keepdim: bool, dtype: dtype?, out",
    "prod": "input, dim: int, keepdim: bool, dtype: dtype?, out",
    "median nanmedian": "input, dim: int, keepdim: bool, values, indices",
    "norm": "input, p: float?, dim: [int], keepdim: bool, out",
    "bernoulli": "input, out | input, p: float, out",
    "normal": "mean, std, out | mean, std: float, out",
    "internal_add_relu": "input, other, alpha: float, out",
    "upsample_nearest2d": "input, output_size: [int], scales_h: float?, scales_w: float?, out",
    "upsample_bilinear2d": """input, output_size: [int], align_corners: bool, scales_h: float?,
        scales_w: float?, out""",
}


@pytest.mark.parametrize("names", EXPECTED, ids=lambda names: names.split()[0])
def test_the_overloads(names):
    expected = sorted(" ".join(form.split()) for form in EXPECTED[names].split("|"))
    for name in words_of(names):
        assert sorted(map(signatures.show, REGISTRY.contract(name).signatures)) == expected


def test_names_without_an_overload_do_not_exist():
    for name in words_of("arange zeros rand fft_fftfreq polygamma split_copy abs_ _softmax"):
        assert not hasattr(ops, name)


def test_a_name_that_torch_lacks_is_absent(monkeypatch):
    monkeypatch.setattr(derived, "names", lambda: frozenset({"abs", "from_a_later_torch"}))
    registry = Registry(backends.load, Selection())
    assert "from_a_later_torch" in registry.known_names()
    assert {"abs", "from_a_later_torch"} & set(registry.names()) == {"abs"}


def test_schema_defaults_and_bare_ints_are_not_accepted():
    x, out = torch.ones(2, 2), torch.zeros(2)
    with pytest.raises(TypeError, match="`keepdim` is missing"):
        ops.sum(x, dim=[0], out=out)
    with pytest.raises(TypeError, match="`dim` needs a list of ints"):
        ops.sum(x, 0, False, None, out)
    with pytest.raises(TypeError, match="`out` is missing"):
        ops.abs(x)


def test_optional_parameters_may_be_left_out():
    out = torch.zeros(())
    ops.sum(torch.ones(2, 3), keepdim=False, out=out)
    assert out == 6


def test_help_shows_the_signatures():
    page = pydoc.render_doc(ops.clamp_max)
    assert "clamp_max(input, max: float, out)" in page
    assert "`(input, max)` changes `input`" in page
    expected = (
        "(input, dim=None, keepdim, dtype=None, out, *, stream=None, implementation_index=None)"
    )
    assert str(inspect.signature(ops.sum)) == expected


def test_a_class_runs_only_when_it_is_called():
    x, values, indices = torch.tensor([1.0, 3, 2]), torch.zeros(1), torch.zeros(1).long()
    topk = ops.Topk(x, 1, 0, True, True, values, indices)
    assert values == 0
    assert topk(x * 2, 1, 0, True, True, values, indices) is None
    assert (values, indices) == (6, 1)


def name_and_role(argument):
    is_mutable = bool(argument.alias_info and argument.alias_info.is_write)
    return "input" if argument.name == "self" else argument.name, is_mutable and argument.kwarg_only


def test_the_metadata_file_leads_from_each_overload_to_its_schema():
    path = Path(ops.__file__).with_name("torch_ops_metadata.json")
    entries = json.loads(path.read_text("utf-8"))["ops"]
    assert len({entry["name"] for entry in entries}) == 495
    for entry in entries:
        names = [parameter["name"] for parameter in entry["params"]]
        assert names in [[p.name for p in s] for s in REGISTRY.contract(entry["name"]).signatures]
        placed = {p["schema_index"]: (p["name"], p["is_out"]) for p in entry["params"]}
        assert placed.pop(None, ("out", True)) == ("out", True)
        packet = getattr(torch.ops.aten, entry["aten_name"])
        schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
        assert any(
            placed.items() <= dict(enumerate(map(name_and_role, s.arguments))).items()
            for s in schemas
        )
    (gather,) = (entry for entry in entries if entry["name"] == "gather")
    assert [tuple(parameter.values()) for parameter in gather["params"]] == [
        ("input", "Tensor", True, False, 0),
        ("index", "Tensor", True, False, 2),
        ("dim", "int", False, False, 1),
        ("sparse_grad", "bool", False, False, 3),
        ("out", "Tensor(a!)", True, True, 4),
    ]
