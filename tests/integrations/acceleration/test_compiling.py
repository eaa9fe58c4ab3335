"""A compiled model keeps our matrix products, and an exported one does not depend on them."""

import pytest
import torch

import infini
from tests.support.acceleration import assert_close, assert_same_output, make_pair, padding, tokens


def compile_counting(model, counts):
    """Appends the number of our products in each graph."""

    def backend(graph, inputs):
        counts.append(sum(node.target is infini.ops.linear for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(("architecture", "products"), [("llama", 8), ("gpt2", 5)])
def test_the_whole_model_is_one_graph(architecture, products):
    stock, ours = make_pair(architecture, num_hidden_layers=1)
    counts = []
    compiled = compile_counting(ours, counts)
    assert_same_output(stock, compiled, tokens(), attention_mask=padding(left=(0, 3)))
    assert counts == [products]


def test_gradients_autocast_and_restore_compile_the_original():
    layer, x, counts = infini.accelerate(torch.nn.Linear(8, 5)), torch.randn(3, 8), []
    compiled = compile_counting(lambda x: layer(x), counts)
    compiled(x)
    with torch.enable_grad():
        compiled(x).sum().backward()
    assert_close(layer.weight.grad, x.sum(0).expand(5, 8))
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(x).dtype == torch.bfloat16
    infini.restore(layer)
    compiled(x)
    assert counts == [1, 0, 0, 0]


def test_a_default_device_does_not_turn_it_off():
    layer, x, counts = infini.accelerate(torch.nn.Linear(8, 5)), torch.randn(3, 8), []
    with torch.device("cpu"):
        actual = compile_counting(lambda x: layer(x), counts)(x)
    assert_close(actual, x @ layer.weight.T + layer.bias)
    assert counts == [1]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_torch_operators(strict):
    model, x = infini.accelerate(torch.nn.Sequential(torch.nn.Linear(8, 5))), torch.randn(3, 8)
    program = torch.export.export(model, (x,), strict=strict)
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.linear.default]
