"""Reports how time and peak memory grow from a usual job to one ten times as large, on CPU slot 0.

    python scripts/scaling.py [PATTERN]

`Work` is the growth of the arithmetic or the bytes that the job needs. `Time` is the best of
several calls, each after the caches were emptied, so that neither size has them to its advantage.
`First call` also plans, but does not compile. `Extra memory` is the peak of resident memory beyond
the arguments and outputs. The exit status is 1 if time or memory grows well beyond the job.
"""

import argparse
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import infini
from infini import conformance, ops
from infini.bench.limits import beyond_cache_bytes
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples.generators import Array, InputGenerator

Arguments = dict[str, Any]
GROWTH = 10
SECONDS_A_SIZE = 0.25
TIME_ALLOWANCE = 3
MEMORY_ALLOWANCE = 1.2
MEMORY_NOISE = 2 << 20

RANDOM = np.random.default_rng(0)
_NORMAL = RANDOM.standard_normal(1_000_003, np.float32)
_BEYOND_CACHES = np.ones(beyond_cache_bytes(), np.uint8)


def normal(*shape: int, dtype: Any = ml_dtypes.bfloat16) -> Array:
    return np.resize(_NORMAL.astype(dtype), shape)


def bits(*shape: int, dtype: Any) -> Array:
    return np.resize(_NORMAL.view(dtype), shape)


def ints(values: Any) -> Array:
    return np.asarray(values, np.int32)


def overlapping(rows: int) -> Arguments:
    memory = normal(rows + 1, 4096)
    return {"input": memory[:-1], "out": memory[1:]}


def limited_embedding(tokens: int) -> Arguments:
    flags = {"padding_idx": None, "scale_grad_by_freq": False, "sparse": False}
    table = {"input": RANDOM.integers(0, 32768, tokens), "weight": normal(32768, 512)}
    return {**table, **flags, "max_norm": 100.0, "norm_type": 2.0}


def rotation(tokens: int) -> Arguments:
    heads = {"query": normal(tokens, 32, 128), "key": normal(tokens, 8, 128), "head_size": 128}
    table = normal(tokens, 128) * 0  # Calls in a row would let other values overflow.
    return {"positions": np.arange(tokens), **heads, "cos_sin_cache": table, "is_neox": True}


def caching(tokens: int) -> Arguments:
    one = np.ones(1, np.float32)
    return {
        **{name: normal(tokens, 8, 128) for name in ("key", "value")},
        **{name: normal(tokens // 16, 16, 8, 128) for name in ("key_cache", "value_cache")},
        "slot_mapping": RANDOM.permutation(tokens),
        "k_scale": one,
        "v_scale": one,
        "kv_cache_dtype": "auto",
    }


def product(rows: int, width: int, depth: int) -> Arguments:
    return {"input": normal(rows, depth), "weight": normal(width, depth)}


def convolving(height: int) -> Arguments:
    steps = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    return {"input": normal(1, 64, height, 224), "weight": normal(64, 64, 3, 3), **steps}


def prefill(sequences: int, length: int, window: int = -1) -> Arguments:
    totals = ints(np.arange(sequences + 1) * length)
    return {
        "q": normal(sequences * length, 8, 128),
        **{name: normal(sequences * length, 2, 128) for name in "kv"},
        "cu_seqlens_q": totals,
        "cu_seqlens_k": totals,
        "max_seqlen_q": length,
        "max_seqlen_k": length,
        "dropout_p": 0.0,
        "causal": True,
        "window_size": (window, -1),
        "softcap": 0.0,
        "deterministic": False,
        "return_attn_probs": False,
    }


def decode(sequences: int, length: int, capacity: int = 0) -> Arguments:
    pages = sequences * length // 16
    table = np.zeros((sequences, max(length, capacity) // 16), np.int32)
    table[:, : length // 16] = RANDOM.permutation(pages).reshape(sequences, -1)
    return {
        "q": normal(sequences, 1, 32, 128),
        **{name: normal(pages, 16, 8, 128) for name in ("k_cache", "v_cache")},
        "cache_seqlens": ints([length] * sequences),
        "block_table": table,
        "causal": True,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "rotary_interleaved": False,
        "num_splits": 0,
        "return_softmax_lse": False,
    }


def penalties(tokens: int) -> Arguments:
    return {
        "logits": normal(1, 128256, dtype=np.float32),
        "top_k": ints([50]),
        "frequency_penalty": np.full(1, 0.1, np.float32),
        "token_ids": RANDOM.integers(0, 128256, tokens),
        "cu_seqlens": ints([0, tokens]),
    }


def sampling(vocabulary: int, k: int) -> Arguments:
    return {
        "logits": normal(4, vocabulary, dtype=np.float32),
        "top_k": ints([k] * 4),
        "top_p": np.full(4, 0.9, np.float32),
        "seed": 0,
        "filter_apply_order": "top_k_first",
        "deterministic": True,
        "check_nan": False,
    }


def gating(tokens: int, experts: int, k: int) -> Arguments:
    weights = np.ones((tokens, k), np.float32)
    return {"gating_output": normal(tokens, experts), "renormalize": True, "topk_weights": weights}


def sorting(tokens: int, experts: int) -> Arguments:
    ids = ints(RANDOM.integers(0, experts, (tokens, 8)))
    return {"topk_ids": ids, "num_experts": experts, "block_size": 16}


def int8_product(rows: int) -> Arguments:
    one = np.ones(1, np.float32)
    a, b = bits(rows, 2048, dtype=np.int8), bits(2048, 2048, dtype=np.int8).T
    return {"a": a, "b": b, "scale_a": one, "scale_b": one, "out_dtype": dtypes.bfloat16}


def int4_experts(tokens: int, experts: int) -> Arguments:
    ids = ints(RANDOM.random((tokens, experts)).argsort()[:, :2])
    tables = ops.moe_align_block_size(ids, None, experts, 16)
    return {
        "input": normal(tokens, 1024),
        "b_qweight": bits(experts, 1024, 512, dtype=np.uint8),
        "b_scales": normal(experts, 1024, 8),
        **dict(zip(("sorted_token_ids", "expert_ids", "num_tokens_post_pad"), tables, strict=True)),
        "top_k": 2,
        "block_size_m": 16,
        "block_size_n": 128,
        "block_size_k": 128,
        "bit": 4,
    }


def repacking(depth: int) -> Arguments:
    weights = {"b_q_weight": bits(depth // 8, 4096, dtype=np.int32), "perm": ints([])}
    return {**weights, "size_k": depth, "size_n": 4096, "num_bits": 4, "is_a_8bit": False}


class Job(NamedTuple):
    operator: str
    what: str
    usual: int
    make: Callable[[int], Arguments]
    work: int = GROWTH


JOBS = [
    Job("silu_and_mul", "rows", 512, lambda n: {"input": normal(n, 8192)}),
    Job("silu", "rows, with `out` over `input`", 512, overlapping),
    Job("copy", "rows, transposed", 512, lambda n: {"src": normal(n, 4096).T, "non_blocking": 0}),
    Job("cat", "members", 100, lambda n: {"tensors": list(normal(n, 4, 4096)), "dim": 0}),
    Job("embedding", "tokens, with `max_norm`", 1024, limited_embedding),
    Job("rms_norm", "rows", 512, lambda n: {"input": normal(n, 4096), "weight": normal(4096)}),
    Job("rms_norm", "columns", 4096, lambda n: {"input": normal(512, n), "weight": normal(n)}),
    Job("softmax", "columns", 128256, lambda n: {"input": normal(16, n), "dim": 1}),
    Job("softmax", "rows, along them", 512, lambda n: {"input": normal(n, 4096), "dim": 0}),
    Job("rotary_embedding", "tokens", 512, rotation),
    Job("reshape_and_cache_flash", "tokens", 1024, caching),
    Job("linear", "rows", 256, lambda n: product(n, 2048, 2048)),
    Job("linear", "steps of depth", 2048, lambda n: product(256, 2048, n)),
    Job("linear", "outputs of one row", 4096, lambda n: product(1, n, 4096)),
    Job("conv2d", "rows of an image", 224, convolving),
    Job("flash_attn_varlen_func", "causal tokens", 1024, lambda n: prefill(1, n), GROWTH**2),
    Job("flash_attn_varlen_func", "tokens, in a window", 2048, lambda n: prefill(1, n, 128)),
    Job("flash_attn_varlen_func", "sequences", 256, lambda n: prefill(n, 16)),
    Job("flash_attn_with_kvcache", "keys", 4096, lambda n: decode(1, n)),
    Job("flash_attn_with_kvcache", "sequences", 32, lambda n: decode(n, 128)),
    Job("flash_attn_with_kvcache", "places, 512 in use", 32768, lambda n: decode(8, 512, n), 1),
    Job("sample_tokens", "tokens of history", 100_000, penalties),
    Job("top_k_top_p_sampling_from_logits", "logits, k 50", 128256, lambda n: sampling(n, 50)),
    Job("top_k_top_p_sampling_from_logits", "logits, p alone", 128256, lambda n: sampling(n, 0)),
    Job("top_k_top_p_sampling_from_logits", "for k", 1000, lambda n: sampling(128256, n)),
    Job("topk_softmax", "tokens", 2048, lambda n: gating(n, 128, 8)),
    Job("topk_softmax", "experts", 128, lambda n: gating(2048, n, 8)),
    Job("moe_align_block_size", "tokens", 2048, lambda n: sorting(n, 128)),
    Job("moe_align_block_size", "experts", 128, lambda n: sorting(2048, n)),
    Job("moe_sum", "tokens", 256, lambda n: {"input": normal(n, 8, 2048)}),
    Job("cutlass_scaled_mm", "rows", 256, int8_product),
    Job("moe_wna16_gemm", "tokens", 256, lambda n: int4_experts(n, 8)),
    Job("moe_wna16_gemm", "experts, 16 tokens each", 8, lambda n: int4_experts(8 * n, n)),
    Job("gptq_marlin_repack", "rows", 4096, repacking),
]


class Cost(NamedTuple):
    seconds: float
    first_seconds: float
    extra_bytes: int


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10


def in_a_new_thread(function: Callable[[], Any]) -> Any:
    """A thread keeps its scratch memory between calls, so only a new one shows what one needs."""
    with ThreadPoolExecutor(1) as pool:
        task = Path(f"/proc/self/task/{pool.submit(threading.get_native_id).result()}")
        result = pool.submit(function).result()
    while task.exists():  # Its scratch memory is freed after Python has let go of it.
        time.sleep(0.001)
    return result


def measure(job: Job, size: int, seconds: float) -> Cost:
    contract, function = CONTRACTS[job.operator], getattr(ops, job.operator)
    arguments = conformance.with_outputs(
        contract, job.make(size), InputGenerator(dtypes.bfloat16, "")
    )

    def timed() -> float:
        _BEYOND_CACHES[::64].max()
        start = time.perf_counter()
        function(**arguments, implementation_index=0)
        return time.perf_counter() - start

    def first_call() -> float:
        getattr(ops, contract.class_name).clear_cache()
        return timed()

    def cost() -> Cost:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        times: list[float] = []
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(times) < 3:
            times.append(timed())
        # A short call may end before a new thread has touched its scratch memory, so all count.
        extra = max(resident_bytes("VmHWM") - before, 0)
        return Cost(min(times), min(first_call(), first_call()), extra)

    in_a_new_thread(timed)  # Compiles.
    result: Cost = in_a_new_thread(cost)
    return result


def grows_too_fast(job: Job, usual: Cost, large: Cost) -> bool:
    allowed = TIME_ALLOWANCE * job.work
    return (
        large.seconds > allowed * usual.seconds
        or large.first_seconds > allowed * usual.first_seconds
        or large.extra_bytes > MEMORY_ALLOWANCE * GROWTH * usual.extra_bytes + MEMORY_NOISE
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for operators")
    parser.add_argument("--seconds", type=float, default=SECONDS_A_SIZE, help="to time each size")
    options = parser.parse_args()
    print(f"bfloat16 on {infini.get_num_threads()} threads\n")
    print("| Operator | Usual job | Work | Time, ms | Time | First call | Extra memory, MiB |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    faults = []
    for job in (job for job in JOBS if re.search(options.pattern, job.operator)):
        usual, large = (measure(job, job.usual * n, options.seconds) for n in (1, GROWTH))
        cells = (
            f"`{job.operator}`",
            f"{job.usual} {job.what}",
            f"{job.work}x",
            f"{usual.seconds * 1e3:.3g} to {large.seconds * 1e3:.3g}",
            f"{large.seconds / usual.seconds:.1f}x",
            f"{large.first_seconds / usual.first_seconds:.1f}x",
            f"{usual.extra_bytes / 2**20:.1f} to {large.extra_bytes / 2**20:.1f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        if grows_too_fast(job, usual, large):
            faults.append(f"{job.operator} ({job.what})")
    print(f"\nGrowing faster than the job: {', '.join(faults) or 'nothing'}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
