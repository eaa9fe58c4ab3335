"""The Triton kernels of recurrent layers: chunks, bad indices and the code for a GPU."""

import itertools
import re

import numpy as np
import pytest

from infini import conformance, ops
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples.generators import InputGenerator
from infini.samples.recurrent import conv_arguments, delta_arguments, scan_arguments
from infini.samples.registry import Case
from tests.support.triton_checks import as_on_a_device
from tests.support.triton_targets import compile_call
from tests.support.triton_workers import SLOT, compiling, interpreted

CALLS = {
    "gated_delta_rule": (delta_arguments, (1, 2, 19, 5), (16, 16, 128, 128)),
    "selective_scan": (scan_arguments, (1, 2, 19, 5), (1, 48, 128, 64)),
    "causal_conv1d": (conv_arguments, (21,), (6144,)),
}
"""How to make a call, with small sizes and with a model's."""
BY_TOKEN = {"q", "k", "v", "g", "beta", "x", "dt", "B", "C"}
each_operator = pytest.mark.parametrize("name", CALLS)


def small_call(name, lengths):
    make, sizes, _ = CALLS[name]
    return make(InputGenerator(dtypes.float32, name), lengths, *sizes)


def run(name, arguments, **changes):
    """Returns the output and the new state."""
    arguments = arguments | changes
    state = arguments["state"].copy()
    with as_on_a_device():
        return getattr(ops, name)(**arguments | {"state": state}, implementation_index=SLOT), state


def check(name, arguments):
    contract, draw = CONTRACTS[name], InputGenerator(dtypes.float32, name)
    case = Case(name, conformance.with_outputs(contract, arguments, draw))
    with as_on_a_device():
        actual = conformance.run_on_device(contract, case, SLOT, "cpu")
    conformance.compare(contract, case, draw.dtype, actual, conformance.reference(contract, case))


@each_operator
@interpreted
def test_the_bits_are_the_same_whole_in_chunks_and_token_by_token(name):
    arguments = small_call(name, [19])
    expected, final = run(name, arguments)
    for edges in ([0, 2, 13, 19], range(20)):
        state = arguments["state"]
        for start, stop in itertools.pairwise(edges):
            chunk = {key: arguments[key][start:stop] for key in BY_TOKEN & arguments.keys()}
            totals = np.array([0, stop - start])
            out, state = run(name, arguments, **chunk, state=state, cu_seqlens=totals)
            assert out.tobytes() == expected[start:stop].tobytes()
        assert state.tobytes() == final.tobytes()


@each_operator
@interpreted
def test_totals_are_cut_to_the_tensor_and_a_slot_outside_the_pool_is_none(name):
    arguments = small_call(name, [2, 1, 1, 2])
    expected = run(name, arguments, state_indices=np.array([3, -1, -1, 0]))
    totals, slots = np.array([-9, 2, 3, 4, 2**32 + 1]), np.array([3, 5, 2**32 + 1, 0])
    actual = run(name, arguments, cu_seqlens=totals, state_indices=slots)
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in expected]
    _, state = run(name, arguments, cu_seqlens=np.array([7, 5, 2, -1, -(2**40)]))
    assert state.tobytes() == arguments["state"].tobytes()


@each_operator
@interpreted
def test_a_fresh_sequence_does_not_read_its_slot(name):
    arguments = small_call(name, [2]) | {"has_initial_state": np.zeros(1, bool)}
    arguments["state"][:] = np.nan
    check(name, arguments)


@interpreted
def test_a_convolution_and_a_state_that_are_longer_than_a_tile():
    draw = InputGenerator(dtypes.float32, "long")
    arguments = conv_arguments(draw, [3, 70], 5, 12)
    check("causal_conv1d", arguments | {"state": draw.normal(3, 5, 40)})


@pytest.mark.parametrize("norm_before_gate", [True, False])
@interpreted
def test_groups_that_are_longer_than_a_program_holds(norm_before_gate):
    draw, size = InputGenerator(dtypes.float32, "long"), 20001
    arguments = {name: draw.normal(2 * size) for name in ("x", "weight", "z")}
    check("rms_norm_gated", arguments | {"group_size": size, "norm_before_gate": norm_before_gate})


@pytest.mark.slow
@each_operator
@compiling
def test_one_kernel_serves_every_batch_and_moves_128_bits_at_a_time(name):
    make, _, sizes = CALLS[name]
    draw = InputGenerator(dtypes.bfloat16, name)
    calls = [make(draw, lengths, *sizes) for lengths in ([1], [16], [1, 1, 40])]
    kernels = [compile_call(name, call, "sm_90")[0] for call in calls]
    assert len({kernel.hash for kernel in kernels}) == 1
    for kind in ("ld", "st"):
        assert re.search(rf"\b{kind}\.global\.v4\.b32", kernels[0].asm["ptx"])
