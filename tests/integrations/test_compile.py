"""Plain `infini.ops` calls under `torch.compile` and `torch.export`."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from infini import conformance, dequantize, ops, quantize, run_calls
from tests.support.dispatcher import as_tuple, torch_cases
from tests.support.operators import TESTED
from tests.support.processes import run_python


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Block(torch.nn.Module):
    """It returns outputs, fills them, works in place, and passes a size as a number."""

    def __init__(self):
        super().__init__()
        self.table, self.scale, self.weight = (
            torch.nn.Parameter(torch.randn(shape)) for shape in ((50, 16), (16,), (48, 16))
        )
        self.register_buffer("angles", torch.randn(64, 8))

    def forward(self, ids):
        count = ids.shape[0]
        x = ops.embedding(ids, self.table, None, None, 2.0, False, False)
        normed, x = ops.add_rms_norm(x, ops.silu(x), self.scale, eps=1e-5)
        qkv = torch.empty(count, 48)
        ops.linear(normed, self.weight, out=qkv)
        q, k, v = qkv.view(count, 3, 2, 8).unbind(1)
        ops.rotary_embedding(torch.arange(count), q, k, self.angles, 8, True)
        totals = torch.arange(2, dtype=torch.int32) * count
        attended = ops.flash_attn_varlen_func(q, k, v, totals, totals, count, count)
        return ops.cat([ops.mul(x, self.scale), attended.flatten(1)], dim=1)


def some_ids(count):
    return torch.randint(50, (count,))


def test_one_graph_serves_every_length():
    block, counter = Block(), CompileCounterWithBackend("aot_eager")
    fast = compiled(block, counter, dynamic=True)
    with torch.no_grad():
        for ids in map(some_ids, (5, 16, 33)):
            assert torch.equal(fast(ids), block(ids))
    assert counter.frame_count == 1


@torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # Its probes take many seconds.
def test_inductor():
    """The graph has only our operators, so that no C++ is compiled."""

    def function(x, residual, weight):
        ops.fused_add_rms_norm(x, residual, weight[0], 1e-6)
        out = x.new_empty(len(x), 6)
        ops.linear(x, weight, None, out)
        return ops.silu_and_mul(out)

    fast = compiled(function, "inductor", dynamic=True)
    for count in (3, 17):
        ours = [torch.randn(shape) for shape in ((count, 8), (count, 8), (6, 8))]
        theirs = [tensor.clone() for tensor in ours]
        torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)


def test_compiled_gradients_equal_eager_ones():
    block, ids = Block(), some_ids(7)
    found, expected = (
        torch.autograd.grad(function(ids).square().sum(), [block.table, block.scale])
        for function in (compiled(block, dynamic=True), block)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_every_length(strict):
    block, shapes = Block(), [{0: torch.export.Dim("tokens", max=64)}]
    program = torch.export.export(block, (some_ids(5),), dynamic_shapes=shapes, strict=strict)
    assert "torch.ops.infini.flash_attn_varlen_func.default" in program.graph_module.code
    for ids in map(some_ids, (1, 16)):
        assert torch.equal(program.module()(ids), block(ids))
    assert torch.equal(program.run_decompositions({}).module()(ids), block(ids))


def test_writes_reach_inputs_views_and_aliases():
    def function(x, residual, weight, wide):
        ops.fused_add_rms_norm(x, residual, weight, 1e-6)
        ops.silu(x, x)
        ops.add(wide[:, :8], x, wide[:, 4:], config={"num_warps": 4})
        ops.cumsum(x, 1, None, residual)  # Derived from ATen.
        return wide + 1

    ours = [torch.randn(shape) for shape in ((3, 8), (3, 8), (8,), (3, 12))]
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close(compiled(function)(*ours), function(*theirs), rtol=0, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_length_that_depends_on_data():
    def function(x, weight):
        kept = ops.mul(x[x[:, 0] > 0], weight[1])
        return ops.silu_and_mul(ops.linear(ops.rms_norm(kept, weight[0]), weight))

    fast, weight = compiled(function), torch.randn(6, 8)
    for x in (torch.randn(9, 8), -torch.ones(9, 8)):
        assert torch.equal(fast(x, weight), function(x, weight))


def test_two_draws_without_a_seed_are_not_merged():
    def function(logits):
        first, second = (ops.top_k_top_p_sampler(logits) for _ in range(2))
        return logits.sum(), first != second

    _, differs = compiled(function)(torch.zeros(8, 1000, requires_grad=True))
    assert differs.any()


def test_numbers_for_the_filters_may_change_between_compiled_calls():
    def function(logits, k, p):
        return ops.top_k_top_p_sampling_from_logits(logits, top_k=k, top_p=p, seed=1)

    counter = CompileCounterWithBackend("aot_eager")
    fast, logits = compiled(function, counter, dynamic=True), torch.randn(50, 30)
    fast(logits, 3, 0.9)
    compiles = counter.frame_count
    for k in (2, 7, 30):
        assert torch.equal(fast(logits, k, 0.9), function(logits, k, 0.9))
    assert counter.frame_count == compiles
    for k, p in ((7, 0.2), (None, 0.5), (3, None)):
        assert torch.equal(fast(logits, k, p), function(logits, k, p))


def test_a_bad_call_is_named_when_it_is_traced_or_run():
    with pytest.raises(RuntimeError, match=r"rms_norm: `weight` needs shape \(8,\)"):
        compiled(lambda x: ops.rms_norm(x, x[0, 1:]))(torch.ones(2, 8))
    with pytest.raises(IndexError, match=r"^embedding: `input` needs values at least 0 and less"):
        compiled(lambda ids: ops.embedding(ids, torch.ones(2, 8)))(torch.tensor([2]))


def test_an_instance_breaks_the_graph_and_its_planning_is_not_compiled():
    x, out = torch.randn(3, 8), torch.empty(3, 8)
    torch._dynamo.utils.counters.clear()
    silu, counter = ops.Silu(x, out), CompileCounterWithBackend("eager")

    def function(x):
        silu(x + 1, out)
        return out * 2

    torch.testing.assert_close(
        torch.compile(function, backend=counter)(x), torch.nn.functional.silu(x + 1) * 2
    )
    assert counter.frame_count == torch._dynamo.utils.counters["frames"]["total"] == 2


@pytest.mark.parametrize("name", TESTED)
def test_symbolic_sizes_give_the_real_shapes_and_need_not_differ(name):
    """A guard that two sizes differ would recompile when, say, tokens equal channels."""
    arguments = next(case for case in torch_cases(name) if not case.get("enable_gqa"))
    arguments["implementation_index"] = 8
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def fake(tensor):
        context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * tensor.dim())
        return mode.from_tensor(tensor, symbolic_context=context)

    fakes = conformance.map_tensors(fake, arguments)
    with mode:
        results = as_tuple(getattr(ops, name)(**fakes))
    differences = [g.expr for g in mode.shape_env.guards if str(g.expr).startswith("Ne(")]
    assert not [expression for expression in differences if expression.rhs.free_symbols]
    real = as_tuple(getattr(ops, name)(**arguments))
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in real]


def test_importing_infini_before_torch_and_loading_a_saved_program(tmp_path):
    """`test_device.py` has the other order."""

    class Sigmoid(torch.nn.Module):
        def forward(self, x):
            return ops.sigmoid(x)

    path = str(tmp_path / "program.pt2")
    torch.export.save(torch.export.export(Sigmoid(), (torch.ones(3, 8),)), path)
    run_python(f"""
        import sys, infini
        from infini.ops import silu
        assert "torch" not in sys.modules
        import torch
        assert "infini.integrations" not in repr((torch.__loader__, torch.__spec__.loader))
        assert torch.ops.infini.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
        x = torch.randn(3, 8)
        fast = torch.compile(lambda x: infini.ops.add(silu(x), x), fullgraph=True, backend="eager")
        torch.testing.assert_close(fast(x), torch.nn.functional.silu(x) + x)
        torch.testing.assert_close(torch.export.load({path!r}).module()(x), x.sigmoid())
    """)


def test_run_calls_is_traced_as_its_loop():
    def function(x):
        doubled, out = torch.empty_like(x), torch.empty_like(x)
        run_calls([(ops.add, x, x, doubled), (ops.relu, doubled, out)])
        return out

    x = torch.randn(3, 8)
    assert torch.equal(compiled(function)(x), (x + x).relu())


@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_a_packed_weight_passes_as_an_argument_or_a_constant():
    first, second = (quantize(torch.randn(rows, 64), "q4_0") for rows in (64, 20))

    def function(x, weight):
        return ops.quantized_linear(ops.quantized_linear(x, first), weight, activation="relu")

    fast = compiled(function, "inductor", dynamic=True)
    for x in (torch.randn(3, 64), torch.randn(9, 64)):
        assert torch.equal(fast(x, second), function(x, second))
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(compiled(ops.quantized_linear)(x, second).sum(), x)
    torch.testing.assert_close(gradient, dequantize(second).sum(0).expand(9, 64))


def test_fused_moe_takes_two_packed_weights():
    w1, w2 = (quantize(torch.randn(3, rows, 32), "q4_0") for rows in (64, 32))
    arguments = torch.randn(1, 32), w1, w2, torch.rand(1, 2), torch.tensor([[2, 0]])
    assert torch.equal(compiled(ops.fused_moe)(*arguments), ops.fused_moe(*arguments))
