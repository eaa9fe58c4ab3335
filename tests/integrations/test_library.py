"""`torch.ops.infini`: its schemas, its kernels, and which calls reach it."""

import re

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from infini import ops
from infini.backends import REGISTRY
from infini.integrations.dispatcher import schemas
from tests.support.dispatcher import Recorder, as_tuple, copied, dispatched, tensors_of, torch_cases
from tests.support.operators import TESTED


def repeatable_cases(name, with_outputs):
    """A draw without a seed is repeatable if there is one token to draw from."""
    for arguments in torch_cases(name, with_outputs=with_outputs):
        if name.startswith("top_k_top_p") and arguments.get("seed") is None:
            arguments["logits"][:, 0] = 100
        yield {**arguments, "implementation_index": 8}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", TESTED)
def test_the_cases_give_the_same_results_and_pass_opcheck(name):
    checked = set()
    for arguments in (*repeatable_cases(name, False), *repeatable_cases(name, True)):
        direct, detoured = copied(arguments), copied(arguments)
        (operator, values, keywords), results = dispatched(name, detoured)
        assert_identical(as_tuple(results), as_tuple(getattr(ops, name)(**direct)))
        assert_identical(tensors_of(detoured), tensors_of(direct))
        if operator in checked:
            continue
        checked.add(operator)
        values = tree_map_only(torch.Tensor, torch.clone, values)
        for declared, value in zip(operator._schema.arguments, values, strict=False):
            is_float_input = (
                getattr(value, "dtype", None) == torch.float32 and not declared.is_write
            )
            if is_float_input and operator._schema.returns:
                value.requires_grad_()
        torch.library.opcheck(operator, values, keywords)
    assert checked


def test_every_hand_written_operator_is_there():
    assert all(getattr(torch.ops.infini, name).overloads() for name in TESTED)
    assert set(TESTED) < set(dir(torch.ops.infini))
    assert not hasattr(torch.ops.infini, "rms_nrom")


def test_every_schema_parses_and_differs_by_more_than_its_marks():
    for name in REGISTRY.names():
        texts = [overload.schema() for overload in schemas.overloads(REGISTRY.contract(name))]
        parsed = [str(torch._C.parse_schema(text)) for text in texts]
        bare = {re.sub(r"^[\w.]+|\(a\d+!\)|=[^,)]+", "", text) for text in parsed}
        assert len(bare) == len(texts) > 0, name


def test_the_schemas_that_saved_programs_rely_on():
    keywords = "*, SymInt? stream=None, int? implementation_index=None"
    assert str(torch.ops.infini.rms_norm.form2_out._schema) == (
        "infini::rms_norm.form2_out(Tensor input, Tensor weight, Scalar eps, "
        f"Tensor(a3!) out, {keywords}) -> ()"
    )
    assert set(torch.ops.infini.add_rms_norm.overloads()) == {
        *("default", "out", "mixed", "form2", "form2_out", "form2_mixed")
    }


def test_a_tensor_of_one_element_is_not_taken_for_a_number():
    x, out = torch.ones(1), torch.zeros(1)
    assert torch.ops.infini.add(x, x, out) is None
    assert out == 2
    assert torch.ops.infini.add(x, x, 3) == 4


def test_a_read_only_overload_refuses_a_call_that_writes():
    ids, weight = torch.tensor([0]), torch.full((2, 3), 5.0)
    overload = torch.ops.infini.embedding.form2_readonly
    assert overload(ids, weight, None, None, 2.0, False, False).sum() == 15
    with pytest.raises(ValueError, match=r"^embedding: `weight` is changed by this call"):
        overload(ids, weight, None, 1.0, 2.0, False, False)
    assert weight.sum() == 30


def test_fake_and_meta_tensors_are_checked():
    with FakeTensorMode():
        x = torch.empty(3, 8, dtype=torch.bfloat16)
        y = ops.silu_and_mul(x)
        with pytest.raises(ValueError, match=r"^rms_norm: `weight` needs shape \(8,\)"):
            ops.rms_norm(x, torch.empty(7))
    assert (y.shape, y.dtype) == ((3, 4), torch.bfloat16)
    assert torch.ops.infini.silu_and_mul(torch.empty(3, 8, device="meta")).shape == (3, 4)


def test_a_trace_of_real_tensors_holds_the_calls():
    def function(x):
        ops.mul(x, x, x)
        return ops.add(x, x)

    graph = make_fx(function)(torch.ones(3))
    assert graph(torch.full((3,), 3.0)).tolist() == [18] * 3


def test_arrays_stay_arrays_under_a_mode():
    out = np.zeros(3, "f")
    with Recorder() as recorder:
        ops.add(torch.ones(3), torch.ones(3), out)
        assert type(ops.add(out, torch.ones(3))) is np.ndarray
    assert out.tolist() == [2] * 3
    assert not recorder.calls


def test_plain_eager_calls_do_not_go_through_torch(monkeypatch):
    monkeypatch.setattr(ops.silu, "_call_through_torch", lambda *arguments: "detour")
    x, out = torch.nn.Parameter(torch.ones(3)), torch.empty(3)
    assert ops.silu(x, out) is None
    assert torch.equal(ops.silu(x.detach()), out)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(ops.silu(x), out)
    assert ops.silu(x) == "detour"
