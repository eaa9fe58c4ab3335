"""The limits that docs/usage.md states, and running out of scratch memory."""

import numpy as np
import pytest
import torch

from infini import ops
from infini.backends.cpu.drivers.program import Program
from infini.jit import Kernel
from tests.backends.test_flash_attention_edges import ints, kvcache
from tests.backends.test_routing import gate
from tests.backends.test_sampling import sample
from tests.support.attention import attend
from tests.support.calls import assert_near, normal
from tests.support.operators import each_cpu_slot, forget_plans
from tests.support.processes import run_python


def blank(*shape, dtype=np.float32):
    """Of any size, in no memory."""
    return np.broadcast_to(dtype(0), shape)


def of_rank(rank, slot):
    x = torch.tensor([-1.0, 2.0]).view(*[1] * (rank - 1), 2)
    assert ops.relu(x, implementation_index=slot).flatten().tolist() == [0, 2]


def of_head_size(size, slot):
    q, k, v = normal(1, 1, 1, size), *normal(2, 1, 3, 1, size)
    actual = ops.flash_attn_with_kvcache(q, k, v, implementation_index=slot)
    assert_near(actual[0], attend(q[0], k[0], v[0])[0], 1e-5, 1e-5)


def of_length(length, slot):
    cache = np.broadcast_to(np.full(8, 3, np.float32), (2, length, 1, 8))
    arguments = kvcache(k_cache=cache, v_cache=cache, block_table=None, cache_seqlens=ints([5, 3]))
    ops.flash_attn_with_kvcache(**arguments, implementation_index=slot)
    assert_near(arguments["out"], np.full((2, 1, 1, 8), 3), 1e-6)


def last_is_largest(size):
    row = np.zeros((1, size), np.float32)
    row[0, -1] = 1
    return row


def of_vocabulary(size, slot):
    assert sample(last_is_largest(size), 1, slot=slot) == size - 1


def of_scored_experts(count, slot):
    assert gate("topk_softmax", last_is_largest(count), 1, slot)[1] == count - 1


def of_sorted_experts(count, slot):
    lists = ops.moe_align_block_size(ints([[count - 1]]), None, count, 1, implementation_index=slot)
    assert [x.tolist() for x in lists] == [[0], [count - 1], [1]]


LIMITS = {
    of_rank: (64, "the limit is 64"),
    of_head_size: (1024, "a head size of 1 to 1024, got 1025"),
    of_length: (2**30 - 1, f"fewer than {2**30} tokens"),
    of_vocabulary: (2**24, f"1 to {2**24} columns"),
    of_scored_experts: (2**20, f"1 to {2**20} columns"),
    of_sorted_experts: (2**20, f"from 1 to {2**20}, got"),
}
each_limit = pytest.mark.parametrize("call", LIMITS, ids=lambda call: call.__name__[len("of_") :])


@each_limit
def test_a_call_at_the_limit_is_right(call):
    call(LIMITS[call][0], 0)


@each_cpu_slot
@each_limit
def test_one_more_is_refused_before_any_kernel_is_sought(call, slot, monkeypatch):
    monkeypatch.delattr(Kernel, "compiled")
    limit, message = LIMITS[call]
    with pytest.raises(ValueError, match=message):
        call(limit + 1, slot)


@each_cpu_slot
def test_routes_are_numbered_in_32_bits(slot):
    ids = blank(2**28, 8, dtype=np.int32)
    with pytest.raises(ValueError, match=f"`topk_ids` needs at most {2**31 - 1} routes"):
        ops.moe_align_block_size(ids, None, 8, 1, implementation_index=slot)


def torch_blank(*shape, dtype=np.float32):
    return torch.from_numpy(np.zeros((), dtype)).expand(shape)


def differentiable_blank(*shape, dtype=np.float32):
    return torch_blank(*shape, dtype=dtype).requires_grad_(dtype is np.float32)


SQUARE_OUTPUTS = {
    "add": lambda blank, n: [blank(n, 1), blank(1, n)],
    "mul": lambda blank, n: [blank(n, 1), blank(1, n)],
    "linear": lambda blank, n: [blank(n, 1), blank(n, 1)],
    "matmul": lambda blank, n: [blank(n, 0), blank(0, n)],
    "embedding": lambda blank, n: [blank(n, dtype=np.int64), blank(1, n)],
}


@pytest.mark.parametrize("slot", [None, 0, 8])
@pytest.mark.parametrize("make", [blank, torch_blank, differentiable_blank])
@pytest.mark.parametrize("name", SQUARE_OUTPUTS)
@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (
            2**40,
            ValueError,
            r"`out` needs at most 2\^48 elements, would have shape \(1099511627776, ",
        ),
        (2**24, MemoryError, r"cannot allocate `out`, which is float32\[16777216, 16777216\]"),
    ],
)
def test_an_impossible_output_is_named(size, error, message, name, make, slot):
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(ops, name)(*SQUARE_OUTPUTS[name](make, size), implementation_index=slot)


@pytest.mark.parametrize("make", [blank, torch_blank])
def test_an_impossible_input_is_not_read_for_ever(make):
    row, out = make(1, 2**55), np.zeros((1, 1), np.float32)
    for operator, arguments in ((ops.linear, (row, row, None)), (ops.sum, (row, [1], True, None))):
        with pytest.raises(ValueError, match=rf"^{operator.__name__}: `input` needs at most 2\^48"):
            operator(*arguments, out)


@pytest.mark.parametrize("make", [blank, torch_blank])
def test_an_empty_output_may_be_impossible_too(make):
    with pytest.raises(MemoryError, match=r"^add: cannot allocate `out`"):
        ops.add(make(0, 2**40, 1), make(0, 1, 2**40))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("silu_and_mul", lambda n: [np.empty((n, 64), "f")]),
        ("rms_norm", lambda n: [np.empty((n, 64), "f"), blank(64)]),
        ("softmax", lambda n: [np.empty((n, 64), "f"), 1]),
        ("scaled_dot_product_attention", lambda n: [np.empty((1, 1, n, 8), "f")] * 3),
    ],
    ids=["elementwise", "norm", "softmax", "prefill"],
)
def test_scratch_memory_does_not_grow_with_the_tokens(name, make, monkeypatch):
    fewer, more = scratch_bytes(name, make, (100_000, 1_000_000), monkeypatch)
    assert fewer == more < 1 << 20


def test_decode_attention_saves_sums_for_a_small_part_of_the_cache(monkeypatch):
    def make(keys):
        return [blank(1, 64), *[blank(keys, 64)] * 2]

    counts = 100_000, 1_000_000, 500_000_000
    sizes = scratch_bytes("scaled_dot_product_attention", make, counts, monkeypatch)
    assert sizes[1] - sizes[0] < (counts[1] - counts[0]) * 2 * 64 * 4 / 128
    assert sizes[0] < 1 << 20
    assert sizes[2] < 33 << 20


def scratch_bytes(name, make, counts, monkeypatch):
    finish, sizes = Program.work, []

    def note(program, on_fault):
        work = finish(program, on_fault)
        sizes.append(work.shared_scratch + work.thread_scratch)
        return work._replace(steps=())

    monkeypatch.setattr(Program, "work", note)
    try:
        for tokens in counts:
            getattr(ops, name)(*make(tokens), implementation_index=0)
    finally:
        forget_plans()
    return sizes


SHORT_OF_MEMORY = """
    import resource, numpy as np, infini
    from pathlib import Path

    memory = np.zeros(1 << 25, np.float32)
    memory[:4] = -1, 2, -3, 4
    for slot in (0, 8):
        infini.ops.relu(np.ones(1 << 20, np.float32), implementation_index=slot)  # Starts threads.
    infini.ops.relu(memory[4:-1][:4096], memory[5:][:4096])  # Compiles.

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + memory.nbytes // 2, before[1]))
    for slot in (0, 8):
        try:
            infini.ops.relu(memory[:-1], memory[1:], implementation_index=slot)
        except MemoryError as error:
            print(error, memory[:4].tolist())
    resource.setrlimit(resource.RLIMIT_AS, before)
    infini.ops.relu(memory[:-1], memory[1:])
    print(memory[:5].tolist())
"""


def test_failing_to_get_scratch_memory_writes_nothing_and_does_no_lasting_harm():
    *failures, afterwards = run_python(SHORT_OF_MEMORY)[0].splitlines()
    assert len(failures) == 2
    for failure in failures:
        assert failure.startswith("relu: ")
        assert failure.endswith("bytes of scratch memory [-1.0, 2.0, -3.0, 4.0]")
    assert afterwards == "[-1.0, 0.0, 2.0, 0.0, 4.0]"
