"""What `infini.operator` makes is an operator like ours, and `infini.check` finds its faults."""

import contextlib
import pickle
import random

import numpy as np
import pytest
import torch

import infini
from infini import lang, ops
from tests.support.processes import WITHOUT_TORCH, run_python


@infini.operator(reference=lambda x, gate: x * torch.sigmoid(gate))
def gated(x, gate):
    """Gates `x`."""
    return x * lang.sigmoid(gate)


@infini.operator(reference=lambda x, eps: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt())
def norm(x, eps=1e-6):
    return x * lang.rsqrt(lang.mean(x**2) + eps)


@infini.operator(
    reference=lambda x, offset: (x.sum(1) + offset, x * 2),
    shapes="m n -> m, m n",
    tasks=lambda m: m,
)
def both(row, x, offset: int, out, doubled_out):
    total = lang.Sum()
    for span in lang.spans(x.shape[1]):
        total.add(x[row, span])
        doubled_out[row, span] = 2 * x[row, span]
    out[row] = total.total() + offset


def model(x):
    total, doubled = both(norm(gated(x, x[0]), 0.5), -3)
    return doubled * total[:, None]


def exact_model(x):
    x = x.double() * x[0].double().sigmoid()
    x = x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt()
    return 2 * x * (x.sum(1, keepdim=True) - 3)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=1e-5)


def test_it_looks_like_its_function():
    assert (gated.__name__, gated.__module__) == ("gated", __name__)
    assert "Gates `x`." in gated.__doc__
    assert pickle.loads(pickle.dumps(gated)) is gated


def test_outputs_follow_the_inputs():
    x = normal(2, 5)
    assert type(gated(x.numpy(), x.numpy())) is np.ndarray
    assert gated(x.half(), x.half()).dtype is torch.float16
    assert gated(x.half(), x.bfloat16()).dtype is torch.float32
    assert gated(x[:0], x[0]).shape == (0, 5)
    assert gated(x[0, 0], x[0, 0]).shape == ()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: gated(x, x[:, :2]), ValueError, r"`gate` needs a shape that .* got \(2, 2\)"),
        (lambda x: gated(x, x.int()), TypeError, "`gate` needs the dtype float16 .* got int32"),
        (lambda x: gated(x, 0.5), TypeError, "`gate` needs a tensor, got 0.5"),
        (lambda x: gated(x, x, x[0]), ValueError, r"`out` needs shape \(2, 5\), got \(5,\)"),
        (lambda x: gated(x, x, x[0].expand(2, 5)), ValueError, "`out` must not overlap itself"),
        (lambda x: both(x, 0, x[:, 0], x), ValueError, "both written and must not overlap"),
        (lambda x: both(x, 2**63), ValueError, "`offset` needs to be from"),
    ],
)
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=f"test_operators.(gated|both): .*{message}"):
        call(x := normal(2, 5))
    assert torch.equal(x, normal(2, 5))


def test_it_is_recorded_and_profiled():
    x, out = normal(3, 40), torch.empty(3, 40)
    with infini.record() as recording:
        gated(x, x, out)
        norm(out, 0.5, out)
    x.neg_()
    with infini.profile() as profile:
        recording.replay()
    assert torch.equal(out, norm(gated(x, x), 0.5))
    assert {row.operator for row in profile.rows} == {f"{__name__}.gated", f"{__name__}.norm"}


def test_gradients_come_from_the_reference():
    ours, theirs = (normal(3, 20).requires_grad_() for _ in range(2))
    model(ours).sum().backward()
    exact_model(theirs).sum().backward()
    assert_close(ours.grad, theirs.grad)
    with pytest.raises(NotImplementedError, match="no `reference`, and so no gradients"):
        infini.operator(lambda x: x + 1)(ours).sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_is_part_of_one_graph_for_any_size(backend):
    def with_an_output(x):
        gated(x, x, (out := torch.zeros(len(x) + 1, x.shape[1]))[1:])
        return model(x) + out[1:]

    torch.compiler.reset()
    compiled = torch.compile(with_an_output, fullgraph=True, dynamic=True, backend=backend)
    compiled(normal(3, 20))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = normal(5, 33)
        assert_close(compiled(x), exact_model(x) + x * x.sigmoid())


def test_a_name_replaces_nothing():
    def declare(factor):
        @infini.operator(reference=lambda input: input * factor)
        def silu(input):
            return input * factor

        return silu

    x, first, second = normal(4), declare(2), declare(3)
    functions = first, second, ops.silu, torch.ops.infini.silu
    expected = torch.stack([2 * x, 3 * x, *[x * x.sigmoid()] * 2])
    traced = torch.compile(lambda x: [f(x) for f in functions], fullgraph=True, backend="aot_eager")
    assert_close(torch.stack([f(x) for f in functions]), expected)
    assert_close(torch.stack(traced(x)), expected)
    assert_close(second(x, implementation_index=8), 3 * x)


@pytest.mark.slow
def test_an_exported_program_loads_in_another_process(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return model(x)

    torch.export.save(torch.export.export(Model(), (normal(3, 20),)), tmp_path / "model.pt2")
    code = f"""
import torch
from {__name__} import assert_close, exact_model, normal
loaded = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
assert_close(loaded(normal(3, 20)), exact_model(normal(3, 20)))
print("agrees")
"""
    assert run_python(code)[0] == "agrees"


def test_a_lambda_is_part_of_a_graph():
    double = infini.operator(lambda x: 2 * x)
    traced = torch.compile(lambda x: double(x) + 1, fullgraph=True, backend="aot_eager")
    assert traced(torch.ones(1)).tolist() == [3]


def test_an_annotation_makes_a_parameter_optional():
    @infini.operator
    def affine(x, bias: torch.Tensor | None, scale: float | None = 2.0):
        return x * (1 if scale is None else scale) + (0 if bias is None else bias)

    x = torch.ones(1)
    assert [affine(x, None).item(), affine(x, x, None).item()] == [2, 2]


def test_it_needs_no_torch_and_no_selection_leaves_it_out():
    code = """
import numpy as np, infini
print(infini.operator(lambda x: infini.lang.sum(x * 2))(np.ones(3)))
"""
    assert run_python(WITHOUT_TORCH + code, INFINI_OPS_OPS="add")[0] == "[6.]"


def kernel(task, x, out):
    pass


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (torch.relu, {}, "written with `def` or `lambda`"),
        (lambda *x: 0, {}, r"no `\*`"),
        (lambda x, stream: 0, {}, "ASCII names other than stream"),
        (lambda x, out: 0, {}, "no `out`, or else `tasks`"),
        (lambda x, sizes=(1, 2): 0, {}, "the default of `sizes`"),
        (lambda x: 0, {"reference": 3}, "`reference` needs a function"),
        (lambda x: 0, {"shapes": "n -> n"}, "needs `tasks`"),
        (lambda out: 0, {"tasks": 1}, "the task's number first"),
        (kernel, {"tasks": -1}, "`tasks` needs an int"),
        (kernel, {"tasks": lambda rows: rows}, "one of x, out, got 'rows'"),
        (kernel, {"tasks": 1, "shapes": "m, n -> m"}, 'as in "x -> out"'),
        (kernel, {"tasks": 1, "shapes": "(m) -> m"}, r"names and ints.*got '\(m\)'"),
        (kernel, {"tasks": 1, "shapes": "x -> x"}, "other names"),
        (kernel, {"tasks": 1, "check_bounds": 1}, "True, False or None"),
    ],
)
def test_a_bad_declaration(function, options, message):
    with pytest.raises((TypeError, ValueError), match=f"operator: .*{message}"):
        infini.operator(**options)(function)


def test_any_text_for_shapes_is_parsed_or_refused():
    chance, accepted = random.Random(0), 0
    words = ["m", "n", "2", " ", " ", ",", "->", "-", "(", "²", "\n", "9" * 30]
    for _ in range(2000):
        text = "".join(chance.choices(words, k=chance.randrange(7)))
        with contextlib.suppress(ValueError):
            infini.operator(tasks=1, shapes=text)(kernel)
            accepted += 1
            assert (text.count("->"), set(text) & set(",(²")) == (1, set())
    assert accepted > 20


@pytest.mark.parametrize(
    ("formula", "message"), [(lambda x: None, "needs `tasks`"), (lambda x: (x, x), "type tuple")]
)
def test_a_formula_returns_one_value(formula, message):
    with pytest.raises(TypeError, match=f"needs to return one value.*{message}"):
        infini.operator(formula)(np.ones(1))


def test_check_passes_right_operators():
    infini.check(norm)
    infini.check(both, [(normal(2, 9), 4), {"x": np.ones((1, 3)), "offset": np.int64(0)}])


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (lambda x, y: lang.sum(x * y), lambda x, y: (x * y).sum(-1)),
        (lambda x: x * 1e5, lambda x: x * 1e5),
        (lambda x: x * 1e-6, lambda x: x * 1e-6),
    ],
)
def test_check_allows_for_cancellation_and_the_range_of_float16(formula, reference):
    infini.check(infini.operator(reference=reference)(formula))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, a=1.0, b=0.0, bias=None: x / a + b + (0 if bias is None else bias),
        lambda x, a=1.0, b=0.0, bias=None: x * a + (0 if bias is None else bias),
        lambda x, a=1.0, b=0.0, bias=None: x if bias is None else x * a + b + bias,
        lambda x, b=0.5, a=0.5, bias=None: x * a + b + (0 if bias is None else bias),
    ],
)
def test_check_varies_each_number_and_option(formula):
    made = infini.operator(reference=lambda x, a, b, c: x * a + b + (0 if c is None else c))
    with pytest.raises(AssertionError, match="is wrong in"):
        infini.check(made(formula))


def test_check_finds_a_wrong_value_in_the_branch_of_an_option():
    @infini.operator(reference=lambda x, is_squared: x * x if is_squared else x)
    def nearly(x, is_squared=False):
        return x * x * 1.001 if is_squared else x

    with pytest.raises(AssertionError, match=r"nearly\(x=\(1, 1\), is_squared=True\) in float64"):
        infini.check(nearly)
    infini.check(nearly, [(normal(3), True)], tolerance=2e-3)


@pytest.mark.parametrize(
    ("extra", "kind", "message"), [(-1, AssertionError, "nan, not"), (1, IndexError, "axis 0")]
)
def test_check_finds_a_missing_write_and_a_stray_one(extra, kind, message):
    @infini.operator(reference=lambda x: x, shapes="n -> n", tasks=1, check_bounds=False)
    def copy(task, x, out):
        for span in lang.spans(x.shape[0] + extra):
            out[span] = x[span]

    with pytest.raises(kind, match=message):
        infini.check(copy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: infini.check(ops.silu), "from `infini.operator`"),
        (lambda: infini.check(infini.operator(lambda x: x)), "needs a `reference`"),
        (lambda: infini.check(both), "`offset` has no default"),
        (lambda: infini.check(gated, []), "at least one call"),
        (lambda: infini.check(gated, [normal(2)]), "a dict, or a tuple"),
        (lambda: infini.check(gated, tolerance=-1), "0 or more"),
        (
            lambda: infini.check(infini.operator(reference=lambda x: x.sum())(lambda x: x)),
            "the reference failed",
        ),
    ],
)
def test_check_says_what_it_lacks(call, message):
    with pytest.raises((TypeError, ValueError), match=f"check: .*{message}"):
        call()
