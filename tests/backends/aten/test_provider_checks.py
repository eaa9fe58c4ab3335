"""What a linked slot of a derived operator is spared. ATen would judge it only in slot 8."""

import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import infini
from infini import conformance, ops
from infini.backends import REGISTRY
from infini.backends.aten.derived import operators
from infini.backends.aten.derived.execution import Execution
from infini.core import dtypes, platforms
from infini.core.errors import InvalidArgument
from infini.samples.aten import NEED_A_GPU
from tests.backends.aten import agreement, samples
from tests.backends.aten.agreement import checker
from tests.backends.aten.samples import floats
from tests.support.torch_providers import unlinked_afterwards  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_valid_call_passes_and_a_larger_output_does_not():
    for name in samples.RUNNABLE:
        for signature, arguments, results in samples.overloads(name):
            checker(name)(*arguments.values())
            for key in (p.name for p in signature if p.type == "out" and results[p.name].numel()):
                wrong = {**arguments, key: torch.stack([arguments[key]] * 2)}
                with pytest.raises(ValueError, match=f"^{name}: `{key}` needs shape"):
                    checker(name)(*wrong.values())


@pytest.mark.parametrize(
    "name", ["addmm", "bitwise_not", "index", "masked_select", "take", "topk", "linalg_inv"]
)
def test_spoilt_calls_are_judged_as_in_slot_8(name):
    assert not list(agreement.disagreements(name))


def test_a_provider_is_not_called_with_an_output_that_it_would_overrun():
    calls = []

    @infini.link("sin", platform="cpu", slot=20)
    def sin(input, out):
        calls.append(out.shape)

    x = np.ones((3, 4), np.float32)
    with pytest.raises(ValueError, match=re.escape("sin: `out` needs shape (3, 4), got (3, 3)")):
        ops.sin(x, np.ones((3, 3), np.float32), implementation_index=20)
    with pytest.raises(RuntimeError, match=r"^sin: result type Float can't be cast"):
        ops.sin(x, np.ones((3, 4), np.int8), implementation_index=20)
    ops.sin(x, x.copy(), implementation_index=20)
    assert calls == [(3, 4)]


def test_indices_are_checked_on_every_call_of_a_plan():
    calls = []

    @infini.link("index_select", platform="cpu", slot=20)
    def index_select(index, out):
        calls.append(index.tolist())

    def select(*index):
        ops.index_select(np.ones(3), np.array(index), 0, np.ones(2), implementation_index=20)

    select(0, 2)
    with pytest.raises(IndexError, match="`index` needs values at least 0 and less than 3, got 3"):
        select(0, 3)
    assert calls == [[0, 2]]


def test_a_shape_that_depends_on_data_is_checked_on_every_call_of_a_plan():
    nonzero, out = checker("nonzero"), np.zeros((2, 1), np.int64)
    nonzero(np.array([1.0, 0, np.nan]), out)
    with pytest.raises(ValueError, match=re.escape("`out` needs shape (3, 1), got (2, 1)")):
        nonzero(np.ones(3), out)

    index, input = checker("index"), np.ones((3, 4))
    index(input, [np.array([True, False, True])], np.ones((2, 4)))
    with pytest.raises(ValueError, match=re.escape("`out` needs shape (3, 4), got (2, 4)")):
        index(input, [np.array([True, True, True])], np.ones((2, 4)))


@pytest.mark.parametrize(("name", "own", "more"), [("lcm", 1, 0), ("gather", 0, 1)])
def test_slot_8_has_only_its_own_rules_after_a_provider_declines(name, own, more):
    _, arguments, _ = next(samples.overloads(name))
    call = conformance.bound(REGISTRY.contract(name), arguments)
    for _ in range(2):
        call.contract.check_for_providers(call)
        assert len(call.rules) == own + more
    operators.plan(call)
    assert len(call.rules) == own


def test_a_number_gets_a_new_plan_only_where_it_decides(monkeypatch):
    runs, rehearse = [], Execution.rehearse
    monkeypatch.setattr(Execution, "rehearse", lambda *both: runs.append(rehearse(*both)))
    x, whole, power, shrink = floats(3), torch.ones(3).long(), checker("pow"), checker("softshrink")
    leaky = checker("leaky_relu")
    for slope in (0.5, -3.0, 1e9):
        leaky(x, slope, x.clone())
    assert len(runs) == 1

    shrink(x, 0.5, x.clone())
    with pytest.raises(RuntimeError, match=r"^softshrink: lambda must be"):
        shrink(x, -0.5, x.clone())
    power(whole, 2.0, whole.clone())
    for exponent, message in ((2.5, "can't be cast"), (-2.0, "negative integer powers")):
        with pytest.raises(RuntimeError, match=message):
            power(whole, exponent, whole.clone())


def test_a_large_valid_call_is_not_computed_while_it_is_planned(monkeypatch):
    sizes, rehearse = [], Execution.rehearse

    def spy(execution, blanks):
        tensors = filter(torch.is_tensor, blanks.operands.values())
        sizes.extend(tensor.numel() for tensor in tensors if not tensor.is_meta)
        rehearse(execution, blanks)

    monkeypatch.setattr(Execution, "rehearse", spy)
    x, best = torch.empty(512, 512), torch.empty(512, 100)
    checker("mm")(x, x, torch.empty_like(x))
    checker("eq")(x, x, torch.empty_like(x, dtype=torch.bool))
    checker("topk")(x, 100, 1, True, True, best, best.long())
    assert 0 < max(sizes) < 10


def test_blank_indices_fit_the_smallest_size(monkeypatch):
    """ATen trusts these, and would write past its result."""
    seen, rehearse = [], Execution.rehearse
    monkeypatch.setattr(
        Execution, "rehearse", lambda *both: (seen.append(both[1].operands[0]), rehearse(*both))
    )
    rows = np.zeros(3, np.int64)
    checker("internal_convert_indices_from_coo_to_csr")(rows, 1, False, rows[:2].copy())
    assert [blank.tolist() for blank in seen] == [[0, 0, 0]]


def test_a_provider_may_have_a_dtype_that_aten_lacks():
    x, inverse = floats(3, 3).half(), checker("linalg_inv")
    inverse(x, x.clone())
    with pytest.raises(ValueError, match="`out` needs shape"):
        inverse(x, x[:2].clone())
    checker("internal_softmax")(x, 1, True, x.float())
    with pytest.raises(TypeError, match="`out` needs the dtype float32"):
        checker("internal_softmax")(x, 1, True, x.clone())


@pytest.mark.parametrize("name", sorted(NEED_A_GPU))
def test_operators_with_no_cpu_kernel(name):
    for case in conformance.cases(REGISTRY.contract(name), dtypes.float32):
        checker(name)(**case.arguments)
        with pytest.raises(ValueError, match="`out` needs shape"):
            checker(name)(**{**case.arguments, "out": case.arguments["out"][..., 1:]})


def test_an_accelerator_has_the_last_word_on_what_the_cpu_refuses():
    """The meta device stands for one. Like CUDA, it needs no `buffer`."""

    def check(buffer, out):
        arguments = {"grad_output": floats(3), "input": floats(3), "buffer": buffer}
        call = conformance.bound(contract, {**arguments, "grad_input": out})
        call.device = platforms.HOST._replace(type="meta")
        contract.check_for_providers(call)

    contract = REGISTRY.contract("log_sigmoid_backward")
    with pytest.raises(RuntimeError):
        checker(contract.name)(floats(3), floats(3), floats(0), floats(3))
    check(floats(0), floats(3))
    with pytest.raises(InvalidArgument):
        check(floats(0), floats(4))


def test_planning_leaves_no_trace_in_torch():
    x, state = floats(3, 3), torch.get_rng_state()
    with FlopCounterMode(display=False) as counter:
        checker("mm")(*[np.ones((3, 3)) for _ in range(3)])
    checker("bernoulli")(x, x.clone())
    checker("normal")(x, 1.0, x.clone())
    assert counter.get_total_flops() == 0
    assert torch.equal(torch.get_rng_state(), state)
