"""Compiled calls that write to views. Each is compared with the same call run eagerly."""

import contextlib

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only

from infini import ops, run_calls
from infini.backends import REGISTRY
from infini.integrations.dispatcher import schemas
from infini.integrations.dispatcher.binding import Binding
from infini.integrations.dispatcher.views import leaves_base
from tests.support.dispatcher import copied, torch_cases
from tests.support.operators import TESTED
from tests.support.processes import run_python


@pytest.fixture(autouse=True)
def _fresh_start():
    """A cached graph would hide a change to its lowering. The probes take many seconds."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_like_eager(fast, function, calls=((3, 0), (5, 3), (6, 1)), gap=0):
    """`layers` starts at a different place in its storage in each call, and may have gaps."""
    for tokens, first in calls:
        found = []
        for run in (fast, function):
            torch.manual_seed(0)
            x, memory = torch.randn(tokens, 8), torch.randn(16, tokens, 8 + gap)
            found.append((run(x, memory[first : first + 12, :, :8]), x, memory))
        assert_identical(*found)


def views_of_inputs(x, layers):
    ops.relu(x, layers[1])
    ops.add(layers[:1], x, layers[2:3])
    ops.relu(x[1:], layers[3, :-1])
    ops.silu(x[:, :3], layers[4].narrow(1, 2, 3))
    ops.relu(x.t(), layers[5].t())
    ops.fused_add_rms_norm(*layers[6:8].unbind(), layers[0, 1], 1e-6)
    ops.add(layers[8, :, :6], x[:, :6], layers[8, :, 2:])
    run_calls([(ops.silu, x, layers[9]), (ops.mul, layers[9], x, layers[9])])
    torch.ops.infini.relu.out(x[0], layers[10, -1])
    ops.cumsum(x, 1, None, layers[11])  # Derived from ATen.
    return ops.silu(layers[11])


def views_of_intermediates(x, layers):
    made = ops.silu(layers)
    ops.fused_add_rms_norm(made[1], made[3], made[0, 1], 1e-6)
    ops.relu(x, made.as_strided(x.shape, (1, x.shape[0]), 4 * x.numel() + 3))
    ops.relu(x[0, :2], made[6, :2, :2].diagonal())
    return made, ops.add_rms_norm(x, x, x[0], 1e-6, residual_out=made[7])


def all_views(x, layers):
    return views_of_inputs(x, layers), views_of_intermediates(x, layers)


@pytest.mark.parametrize(
    ("backend", "dynamic", "gap", "mode"),
    [
        ("inductor", True, 0, contextlib.nullcontext),
        ("inductor", False, 2, torch.inference_mode),
        ("aot_eager", True, 2, torch.inference_mode),
        ("aot_eager", False, 0, contextlib.nullcontext),
    ],
)
def test_one_graph_writes_each_kind_of_view_wherever_its_base_lies(backend, dynamic, gap, mode):
    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(all_views, fullgraph=True, backend=counter, dynamic=dynamic)
    calls = [(3, 0), (5, 3)] if dynamic else [(3, 2), (3, 0), (3, 3)]
    with mode():
        assert_like_eager(fast, all_views, calls, gap)
    assert counter.frame_count == 1


def smallest_writing_call(name):
    """Its arguments, and the names of the written ones."""
    for arguments in torch_cases(name, with_outputs=True):
        if name.startswith("top_k_top_p"):  # The draw is repeatable with one token to draw from.
            arguments["logits"][:, 0] = 100
        arguments["implementation_index"] = 8
        written = [tensor.name for tensor in Binding(TESTED[name], (), arguments).call.written]
        after = copied(arguments)
        getattr(ops, name)(**after)
        if any(not after[key].allclose(arguments[key], equal_nan=True) for key in written):
            return arguments, written
    raise AssertionError(f"{name} has no case that changes a tensor")


def test_every_operator_writes_to_a_layer_that_is_chosen_at_run_time():
    calls = {name: smallest_writing_call(name) for name in TESTED}
    operators = {name: getattr(ops, name) for name in TESTED}

    def function(stacks, marker):
        layer = len(marker) - 1
        for name, operator in operators.items():
            views = {key: stack[layer] for key, stack in stacks[name].items()}
            operator(**{**calls[name][0], **views})

    before = {
        name: {key: torch.stack([arguments[key]] * 5) for key in written}
        for name, (arguments, written) in calls.items()
    }
    fast = torch.compile(function, fullgraph=True)
    for marker in (torch.empty(2), torch.empty(3)):
        torch._dynamo.mark_dynamic(marker, 0)
        ours, theirs = (tree_map_only(torch.Tensor, torch.clone, before) for _ in range(2))
        for run, memory in ((fast, ours), (function, theirs)):
            run(tree_map_only(torch.Tensor, lambda stack: stack[1:], memory), marker)
        assert_identical(ours, theirs)


def test_every_twin_has_a_schema_of_its_own():
    for name in REGISTRY.names():
        overloads = [o for o in schemas.overloads(REGISTRY.contract(name)) if o.written]
        parsed = [str(torch._C.parse_schema(overload.twin_schema())) for overload in overloads]
        assert len({text.partition("(")[2] for text in parsed}) == len(overloads) > 0, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_layers_of_a_cache_are_written_without_a_copy(dtype):
    def function(key, value, memory, slots, scale):
        for keys, values in (memory.view(torch.float32)[layer] for layer in (1, 2)):
            ops.reshape_and_cache_flash(key, value, slots, scale, scale, "auto", keys, values)

    fast = torch.compile(function, fullgraph=True, dynamic=True)
    with torch.inference_mode():
        (key, value), slots, scale = torch.randn(2, 3, 2, 8), torch.tensor([9, 0, 5]), torch.ones(1)
        ours, theirs = (torch.zeros(3, 2, 64, 4, 2, 8).view(dtype) for _ in range(2))
        function(key, value, theirs, slots, scale)
        _, (code,) = torch._inductor.utils.run_and_get_code(fast, key, value, ours, slots, scale)
    assert_identical(ours, theirs)
    assert "= empty_strided" not in code


def test_writes_among_the_kernels_that_inductor_generates():
    """They are in one graph, because it needs the C++ compiler."""

    def function(x, layers):
        before = layers[:2].clone()
        ops.add(layers[1], x, layers[1])
        change = ops.add(before, layers[:2])

        source = ops.silu(layers)
        clone = source[2].clone()
        ops.add(clone[1:], x[1:], clone[1:])

        part = x * 2
        joined = torch.cat([x + 1, part])
        ops.silu(part, part)

        ops.fused_add_rms_norm(layers.detach()[3], layers.detach()[4], x[0], 1e-6)
        layers.mul_(2)
        ops.relu(x, layers[5])
        return change, source, clone + 1, joined, part + 1

    assert_like_eager(torch.compile(function, fullgraph=True), function, [(3, 2), (3, 3)], gap=2)


def test_views_that_do_overlap_are_still_refused():
    def function(x):
        ops.fused_add_rms_norm(x[1:3], x[2:], x[0], 1e-6)

    with pytest.raises(ValueError, match="are both written and must not overlap"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(4, 8))


def test_a_view_that_leaves_its_base_is_refused_when_it_is_compiled():
    def function(x):
        ops.relu(x, x.as_strided((4,), (1,), 2))

    with pytest.raises(RuntimeError, match=r"relu: `out` needs to lie within .* at offset 2, in"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(8)[:4])


def test_a_view_leaves_its_base_at_either_end_or_in_a_gap():
    memory = torch.arange(60)
    for base in (memory[6:30], memory.view(6, 10)[1:4, 2:8], memory.view(6, 10).t()[::2, 1:]):
        members = set(base.flatten().tolist())
        for start in range(40):
            for shape, strides in (((), ()), ((3,), (1,)), ((2, 2), (10, 2)), ((0,), (1,))):
                view = memory.as_strided(shape, strides, start)
                is_outside = not members.issuperset(view.flatten().tolist())
                assert leaves_base(view, base) == is_outside, (base.stride(), shape, start)


class Layers(torch.nn.Module):
    def forward(self, x, layers):
        ops.relu(x[1:], layers[3, :-1])
        ops.fused_add_rms_norm(layers[1], layers[2], x[0], 1e-6)
        return ops.silu(layers)


def exported():
    tokens = torch.export.Dim("tokens", min=3)
    example = (torch.ones(4, 8), torch.ones(12, 4, 8))
    return torch.export.export(Layers(), example, dynamic_shapes=[{0: tokens}, {1: tokens}])


def test_an_exported_program_compiles():
    program = exported()
    assert "infini_views" not in program.graph_module.code
    assert_like_eager(torch.compile(program.module(), fullgraph=True, dynamic=True), Layers())


def test_a_decomposed_program_runs_compiles_and_loads_in_another_process(tmp_path):
    program, path = exported().run_decompositions({}), str(tmp_path / "program.pt2")
    assert_like_eager(program.module(), Layers())
    assert_like_eager(torch.compile(program.module(), fullgraph=True, dynamic=True), Layers())
    torch.export.save(program, path)
    run_python(f"""
        import infini, torch
        layers = torch.zeros(12, 5, 8)
        torch.export.load({path!r}).module()(torch.ones(5, 8), layers)
        assert layers[3, :-1].sum() == layers.sum() == 32
    """)


@torch.library.custom_op("infini_tests::copy", mutates_args=["out"])
def plain_copy(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x)


def test_a_symbolic_offset_reaches_an_operator_that_has_no_twin():
    """The decomposed programs that earlier releases saved have such offsets."""

    def function(x, layers):
        plain_copy(x, layers[1])

    assert_like_eager(torch.compile(function, fullgraph=True, dynamic=True), function, [(5, 0)])
