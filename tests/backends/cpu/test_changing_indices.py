"""Indices that change during a call give an exception or valid rows, and no stray access.

The kernels run in the checked mode, in which an access outside a tensor is a `SystemError`.
"""

import contextlib
import functools
import itertools
import threading

import numpy as np
import pytest

from infini import conformance, jit, ops
from infini.backends.cpu.drivers import mapping
from infini.backends.cpu.drivers.program import Program
from infini.core import dtypes
from infini.core.tensor import Tensor, constant
from infini.dispatch.planner import Planner
from tests.support.operators import TESTED, compiled_for, forget_plans, usual_dtype

HUGE = 2**30
# These take any index, or derive addresses from floats.
WITHOUT_RULES = {
    "grouped_topk",
    "moe_align_block_size",
    "moe_sum",
    "random_sample_infinilm",
    "top_k_renorm_probs",
    "top_p_renorm_probs",
    "topk_sigmoid",
    "topk_softmax",
}
WITH_RULES = {
    "causal_conv1d",
    "chain_speculative_sampling",
    "embedding",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_moe",
    "gated_delta_rule",
    "get_cutlass_moe_mm_data",
    "gptq_marlin_repack",
    "kv_caching_infinilm",
    "moe_wna16_gemm",
    "paged_attention_infinilm",
    "paged_attention_prefill_infinilm",
    "paged_caching_infinilm",
    "quantized_embedding",
    "quantized_linear",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rotary_embedding",
    "rotary_embedding_infinilm",
    "sample_tokens",
    "selective_scan",
    "top_k_top_p_sampling_from_logits",
}


@pytest.fixture(autouse=True)
def _checked_mode():
    with compiled_for(jit.current_target()._replace(checked=True)):
        yield


@contextlib.contextmanager
def right_or_refused(name):
    try:
        yield
    except (IndexError, ValueError, RuntimeError) as error:
        if not str(error).startswith(f"{name}: "):
            raise


def is_index(member):
    return isinstance(member, Tensor) and member.dtype in dtypes.INDICES and member.size


def indices_of(call):
    """The tensors that the call's rules are about, or without rules all its integer inputs."""
    members = itertools.chain(*call.rules) if call.rules else call.tensors
    return [x for x in members if is_index(x) and not x.argument.is_written]


@functools.cache
def cases_of(name):
    """The first case with each combination of index tensors."""
    contract, dtype, found = TESTED[name], usual_dtype(name, dtypes.bfloat16), {}
    for case in conformance.cases(contract, dtype):
        call = conformance.bound(contract, case.arguments)
        names = frozenset(x.name for x in indices_of(call))
        if all(x.size for x in call.written) and ((call.rules and names) or name in WITHOUT_RULES):
            found.setdefault(names, case)
    assert found
    return [(contract, dtype, case) for case in found.values()]


@pytest.mark.parametrize("name", [*sorted(WITH_RULES), "moe_align_block_size"])
def test_indices_that_change_between_two_steps_are_not_followed(name, monkeypatch):
    """One more step in the plan plays the other thread, at each place in turn."""
    run, choose, place, overwritten = Program.run, Planner.choose, 0, []

    def plan(planner, call):
        def run_after_overwriting(program, *arguments, **keywords):
            if len(program.steps) == place:
                patch.undo()
                overwritten.append(place)
                for tensor in indices_of(call):
                    mapping.map_elements(program, mapping.identity, tensor, constant(HUGE))
            run(program, *arguments, **keywords)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Program, "run", run_after_overwriting)
            return choose(planner, call)

    monkeypatch.setattr(Planner, "choose", plan)
    for contract, dtype, case in cases_of(name):
        expected = None if case.judge else conformance.reference(contract, case)
        for place in itertools.count(1):  # noqa: B007 - `plan` reads it.
            arguments = conformance.map_tensors(np.copy, case.arguments)
            forget_plans()
            overwritten.clear()
            with right_or_refused(name):
                getattr(ops, name)(**arguments, implementation_index=0)
                call = conformance.bound(contract, arguments)
                inputs = {x.name.partition(".")[0] for x in indices_of(call)}
                arguments |= {key: case.arguments[key] for key in inputs}
                conformance.compare(contract, case, dtype, arguments, expected)
            if not overwritten:
                break
        assert place > 1


@contextlib.contextmanager
def flickering(array, wrong):
    """A thread stores `wrong` and the old value by turns. NumPy does so without the GIL."""
    both = np.stack([np.full_like(array, wrong), array])
    shape = (max(20_000 // array.size, 2), *both.shape)
    target = np.lib.stride_tricks.as_strided(array, shape, (0, 0, *array.strides))
    is_started, is_done = threading.Event(), threading.Event()

    def write():
        while not is_done.is_set():
            target[...] = both
            is_started.set()

    thread = threading.Thread(target=write)
    thread.start()
    try:
        is_started.wait()
        yield
    finally:
        is_done.set()
        thread.join()


@pytest.mark.parametrize("name", sorted(WITH_RULES | WITHOUT_RULES))
def test_a_thread_that_keeps_changing_a_tensor_causes_no_stray_access(name):
    operator = functools.partial(getattr(ops, name), implementation_index=0)
    for contract, dtype, case in cases_of(name):
        arguments, arrays = conformance.map_tensors(np.copy, case.arguments), []
        conformance.map_tensors(arrays.append, arguments)
        operator(**arguments)
        for array in arrays:
            is_integer = array.dtype in (np.int32, np.int64)
            if array.size and (is_integer or array is arrays[0]):
                with flickering(array, HUGE if is_integer else np.inf):
                    for _ in range(100):
                        with right_or_refused(name):
                            operator(**arguments)
        arguments = conformance.map_tensors(np.copy, case.arguments)
        operator(**arguments)
        expected = None if case.judge else conformance.reference(contract, case)
        conformance.compare(contract, case, dtype, arguments, expected)
