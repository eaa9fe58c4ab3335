"""A row of attention has the same bits whichever kernel, task and batch it is computed in."""

import itertools

import numpy as np
import pytest

import infini
from infini import jit, ops
from infini.backends.cpu.kernels.attention import decode
from infini.core import dtypes
from tests.support.operators import compiled_for, forget_plans

PAGE = 16
SINKS = {"sinks": np.linspace(-3, 9, 21, dtype=np.float32)}


@pytest.fixture(autouse=True)
def _threads_restored():
    before = infini.get_num_threads()
    yield
    infini.set_num_threads(before)


class Pool:
    """Some sequences' queries, and their keys and values in scattered pages."""

    def __init__(self, draw, lengths, heads, dtype, is_int8, **options):
        (heads, kv_heads, size), pages = heads, -(-max(lengths) // PAGE)
        self.q = [draw.normal(0, 2, (n, heads, size)).astype(dtype.numpy) for n in lengths]
        self.table = draw.permutation(len(lengths) * pages).reshape(len(lengths), pages)
        shape = 2, self.table.size, PAGE, kv_heads, size
        self.caches, self.options = draw.normal(0, 1, shape).astype(dtype.numpy), options
        if is_int8:
            self.caches = draw.integers(-127, 128, shape, np.int8)
            scales = draw.uniform(0.005, 0.02, shape[:-1]).astype(np.float32)
            self.options |= {
                "kv_cache_dtype": "int8",
                "k_scale": scales[0],
                "v_scale": scales[1],
                "k_bias": draw.normal(0, 1, shape[-2:]).astype(np.float32),
                "cos_sin_cache": draw.uniform(-1, 1, (max(lengths), size)).astype(np.float32),
            }

    def attend(self, pieces):
        """Each piece is a sequence's number and a range of its positions."""
        starts = np.cumsum([0, *(stop - start for _, start, stop in pieces)])
        out = ops.paged_attention(
            np.concatenate([self.q[number][start:stop] for number, start, stop in pieces]),
            *self.caches,
            cu_seqlens_q=starts,
            seq_lens=np.array([stop for *_, stop in pieces]),
            block_table=self.table[[number for number, *_ in pieces]],
            **self.options,
            implementation_index=0,
        )
        return [out[start:stop].tobytes() for start, stop in itertools.pairwise(starts)], out


def check_random_schedules(heads, dtype, is_int8=False, **options):
    draw, lengths = np.random.default_rng(0), [700, 300, 129, 5]
    pool = Pool(draw, lengths, heads, dtype, is_int8, **options)
    whole = [pool.attend([(number, 0, n)])[1] for number, n in enumerate(lengths)]
    for _ in range(40):
        infini.set_num_threads(int(draw.choice([1, 2, 3])))
        pieces = []
        for number in draw.integers(len(lengths), size=draw.choice([1, 2, 5, 20])):
            stop = int(draw.integers(1, lengths[number] + 1))
            pieces.append((number, max(stop - draw.choice([0, 1, 1, 1, 2, 5, 9, 17, 90]), 0), stop))
        for (number, start, stop), found in zip(pieces, pool.attend(pieces)[0], strict=True):
            assert found == whole[number][start:stop].tobytes(), (number, start, stop)


@pytest.mark.parametrize(
    ("heads", "dtype", "options"),
    [
        ((9, 3, 64), dtypes.float16, {}),
        ((2, 2, 46), dtypes.float32, {"window_size": (200, 0), "softcap": 5.0}),
        ((21, 1, 40), dtypes.bfloat16, SINKS),
        ((4, 2, 32), dtypes.float32, {"is_int8": True, "alibi_slopes": np.full(4, 0.01, "f")}),
        ((2, 1, 8), dtypes.float64, {}),
    ],
    ids=["float16", "window", "sinks", "int8", "float64"],
)
def test_random_schedules(heads, dtype, options):
    check_random_schedules(heads, dtype, **options)


def test_sequences_whose_sums_are_too_many_to_save(monkeypatch):
    """They are not split by keys, so their heads and then their rows are shared among threads."""
    pool = Pool(np.random.default_rng(0), [700], (21, 1, 40), dtypes.bfloat16, False, **SINKS)
    whole = pool.attend([(0, 0, 700)])[1]
    monkeypatch.setattr(decode, "_MOST_SAVED_BYTES", 0)
    for threads, count in itertools.product((1, 3, 7), (1, 6)):
        forget_plans()
        infini.set_num_threads(threads)
        assert pool.attend([(0, 700 - count, 700)])[0] == [whole[-count:].tobytes()]
    forget_plans()


def every_target():
    """Also the bfloat16 dot on a processor that has it and does not prefer it."""
    hosts = jit.targets.host_targets()
    found = {(each.vector_bytes, each.name.endswith("bf16")): each for each in reversed(hosts)}
    if hosts[0].has("amx-tile"):
        found["dot"] = jit.targets.TARGETS["avx512-bf16"]
    return [each for each in found.values() if each.name != jit.current_target().name]


def test_random_schedules_on_other_instruction_sets():
    for target in every_target():
        with compiled_for(target):
            check_random_schedules((4, 2, 46), dtypes.bfloat16, window_size=(201, 0))


def test_scaled_dot_product_attention_with_any_number_of_queries():
    draw = np.random.default_rng(0)
    q, k, v = (draw.normal(0, 2, (3, 2, n, 64)).astype("f") for n in (60, 333, 333))
    mask = draw.normal(0, 1, (60, 333)).astype("f")
    whole = ops.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    for count in (1, 4, 16, 17, 49):
        part = ops.scaled_dot_product_attention(
            q[1:, :, :count], k[1:], v[1:], attn_mask=mask[:count]
        )
        assert part.tobytes() == whole[1:, :, :count].tobytes()
