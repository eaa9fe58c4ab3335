"""A process's part of a quantised matrix, which needs no vLLM."""

import types

import numpy as np
import pytest
import torch

from infini.integrations.vllm import linear
from infini.integrations.vllm.quantization import matrices
from infini.loaders.files import ModelError
from infini.loaders.quantization_config import WHOLE
from tests.support.checkpoints import pack_awq, pack_gptq

SHAPE = 64, 192


def checkpoint(method, is_ordered=False):
    """Returns the tensors, their scheme and their values."""
    random, groups = np.random.default_rng(0), np.arange(SHAPE[1]) // 64
    groups = random.permutation(groups) if is_ordered else groups
    codes, zeros = random.integers(16, size=SHAPE), random.integers(16, size=(SHAPE[0], 3))
    scales = random.uniform(0.01, 0.02, zeros.shape).astype(np.float16)
    if method == "awq":
        arrays = pack_awq(codes, zeros)
    else:
        arrays = pack_gptq(codes, zeros, 4) | {"g_idx": groups.astype(np.int32)}
    tensors = {name: torch.from_numpy(x) for name, x in (arrays | {"scales": scales.T}).items()}
    values = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    scheme = matrices.scheme_of({"quant_method": method, "group_size": 64})
    return tensors, scheme, torch.from_numpy(values)


def layer_of(parts, shape):
    layer = types.SimpleNamespace(weight=torch.empty(shape))
    linear.install(layer, matrices.pack(parts))
    return layer


@pytest.mark.parametrize("columns", [range(192), range(96, 192), range(48, 96)])
@pytest.mark.parametrize(("method", "is_ordered"), [("awq", False), ("gptq", True)])
def test_any_rows_and_columns_keep_their_values(method, is_ordered, columns):
    tensors, scheme, values = checkpoint(method, is_ordered)
    assert matrices.stored_rows("a", tensors, scheme) == SHAPE[0]
    runs = [range(44, 60), range(3, 12), range(16, 32)]
    due = values[[row for run in runs for row in run]][:, columns]
    layer = layer_of(matrices.stored("a", tensors, scheme, SHAPE, runs, columns), due.shape)
    assert [part.rows for part in layer.packed] == [25, 16]
    assert torch.equal(layer.weight.double(), due)


def test_a_product_pads_its_input_and_splits_its_bias():
    torch.manual_seed(0)
    weight, x, bias = torch.randn(25, 32), torch.randn(2, 3, 20), torch.randn(25)
    parts = [matrices.rounded("a", weight[:16]), matrices.rounded("a", weight[16:, :20])]
    layer = layer_of(parts, (25, 20))
    due = x.double() @ weight[:, :20].double().T + bias
    torch.testing.assert_close(layer.cpu_linear(x, layer.weight, bias), due.float())


@pytest.mark.parametrize("tile", [(WHOLE, WHOLE), (1, WHOLE), (128, 128)])
def test_float8_has_a_scale_for_each_tile(tile):
    weight = torch.randn(130, 384, generator=torch.Generator().manual_seed(0))
    weight[-2:] = 0
    due = weight.clone()
    for band in due.split(tile[0]):
        for block in band.split(tile[1], 1):
            if scale := block.abs().max() / 448:
                block[:] = (block / scale).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(layer_of([matrices.float8("a", weight, tile)], due.shape).weight + 0, due)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": torch.ones(3, 64, dtype=torch.uint8)}, "a.scales needs the dtype .*uint8"),
        ({"qzeros": torch.ones(2, 8, dtype=torch.int32)}, r"a.qzeros of shape \(3, 8\)"),
        ({"g_idx": torch.zeros(192, dtype=torch.int32)}, "a.g_idx has no place"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(changes, message):
    tensors, scheme, _ = checkpoint("awq")
    with pytest.raises(ModelError, match=message):
        matrices.stored("a", tensors | changes, scheme, SHAPE, [range(64)], range(192))


def test_weights_that_are_not_finite_are_refused():
    weight = torch.full((16, 32), torch.nan)
    with pytest.raises(ModelError, match="a has a value that is not finite"):
        matrices.float8("a", weight)
    with pytest.raises(ModelError, match="a has a value that is not finite"):
        matrices.pack([matrices.rounded("a", weight, "q8_0")])
