"""With 64 threads, the products and attention of a 7B model have a task for every thread.

The plans are real, but no kernel is compiled and no tensor is read. Small calls fall short of that,
and each test says how far they may.
"""

from unittest import mock

import numpy as np
import pytest

from infini import PackedWeight, conformance, jit
from infini.backends import REGISTRY
from infini.backends.cpu.drivers.program import Program
from infini.backends.cpu.drivers.standalone import standalone
from infini.backends.cpu.kernels.attention import decode_schedule
from infini.contracts.attention_problem import Attention
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.core.tensor import constant
from infini.formats.table import FORMATS
from infini.jit.kernel import Compiled
from infini.jit.targets import TARGETS, Tuning
from infini.runtime import plan
from infini.samples import recurrent
from infini.samples.generators import InputGenerator

THREADS = 64
MACHINES = [
    target._replace(tuning=Tuning(level2_bytes=size))
    for target in TARGETS.values()
    for size in (512 << 10, 2 << 20)
]
TOKENS = (1, 2, 4, 5, 8, 16, 77, 512, 2048)
# The rows and columns of the weights of Llama 2 7B, Mistral 7B and Qwen2 7B, apart and fused.
WEIGHTS = [
    *((rows, 4096) for rows in (1024, 4096, 6144, 11008, 12288, 14336, 22016, 28672, 32000)),
    *((rows, 3584) for rows in (512, 3584, 4608, 18944, 37888, 152064)),
    *((4096, 11008), (4096, 14336), (3584, 18944)),
]
HEADS = [(32, 32), (32, 8), (28, 4)]


def unread(*shape, dtype=dtypes.bfloat16):
    """Its pages are never touched, so it takes no memory."""
    return np.empty(shape, dtype.numpy)


def fewest_tasks(name, **arguments):
    """The least, over all machines, of the number of tasks in the call's costliest step."""
    contract, run, counts = CONTRACTS[name], Program.run, []
    native = next(REGISTRY.implementations(contract, platforms.CPU))

    def counting(program, kernel, tasks, *others, cost, **constants):
        run(program, kernel, tasks, *others, cost=cost, **constants)
        if tasks:
            steps.append((cost, tasks if program.steps[-1].flags & plan.THREADED else 1))

    with (
        mock.patch.multiple(Program, threads=THREADS, run=counting),
        mock.patch.object(jit.Kernel, "compiled", return_value=Compiled(0, 0)),
    ):
        for machine in MACHINES:
            steps = []
            with jit.using_target(machine):
                native.plan(conformance.bound(contract, arguments))
            counts.append(max(steps)[1])
    return min(counts)


def wanted_tasks(format, tokens, rows):
    if format:  # A task has one or two panels of 16 rows, and a few tokens are not divided.
        return min(THREADS, rows // 32) if tokens <= 16 else THREADS
    if 8 <= tokens <= 77:  # Equal blocks of whole register tiles leave some threads without one.
        return 43 if rows == 512 else 57
    return THREADS


@pytest.mark.parametrize("format", [None, "q4_0", "q4_k", "q8_0"])
def test_products(format):
    for rows, columns in WEIGHTS:
        name, weight = "linear", unread(rows, columns)
        if format:
            data = unread(*FORMATS[format].layout.data_shape(rows, columns), dtype=dtypes.uint8)
            name, weight = "quantized_linear", PackedWeight(data, None, format, rows, columns)
        for tokens in TOKENS:
            tensors = {"input": unread(tokens, columns), "out": unread(tokens, rows)}
            count = fewest_tasks(name, **tensors, weight=weight)
            assert count >= wanted_tasks(format, tokens, rows), (tokens, rows, columns)


def attention_tasks(tokens, keys, heads, kv_heads):
    caches = {name: unread(1, keys, kv_heads, 128) for name in ("k_cache", "v_cache")}
    tensors = {name: unread(1, tokens, heads, 128) for name in ("q", "out")}
    return fewest_tasks("flash_attn_with_kvcache", **tensors, **caches)


@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
def test_attention_in_prefill(heads, kv_heads):
    """A short prompt has a task for each 48 queries, which fill the widest register tile."""
    for tokens in (16, 77, 128, 512, 2048):
        wanted = min(THREADS, tokens * heads // 48)
        assert attention_tasks(tokens, tokens, heads, kv_heads) >= wanted, tokens


@pytest.mark.parametrize(("heads", "kv_heads"), HEADS)
def test_attention_in_decode(heads, kv_heads):
    """A short context has a task for each 256 keys of a KV head."""
    for keys in (128, 512, 2048, 4096, 32768):
        wanted = min(THREADS, kv_heads * max(keys // 256, 1))
        assert attention_tasks(1, keys, heads, kv_heads) >= wanted, keys


@standalone
def schedule_of(program, q, cache, starts, places, heads, rows, splits, saved):
    problem = Attention(q, cache, cache, q, constant(1.0), window_right=0)
    tables = decode_schedule.Schedule(starts, places, heads, rows, splits, saved)
    limits = 1 << 10, 8 * THREADS, THREADS
    program.run(decode_schedule.fill_schedule, 1, problem, tables, *limits, cost=0, height=4)


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "keys", "readings"),
    [
        (9, 32, 32, 4096, 1),
        (9, 32, 8, 4096, 1),
        (1, 16, 1, 8192, 1),
        (1, 128, 1, 8192, 1),
        (1, 128, 1, 1024, 8),
    ],
)
def test_drafts_and_latent_heads_share_a_reading_of_the_keys(
    tokens, heads, kv_heads, keys, readings
):
    """Keys are read again only if they have too few blocks to keep the threads busy."""
    starts, places, _, rows, _ = tables = np.zeros((5, 2), np.int64)
    q, cache = unread(1, tokens, heads, 8), unread(1, keys, kv_heads, 8)
    schedule_of(q, cache, *tables, unread(10**5, 1))
    assert starts[1] >= THREADS
    assert places[0] >= 0  # Its blocks go to different tasks.
    assert rows[0] * readings == tokens * heads // kv_heads


@pytest.mark.parametrize("lengths", [[1], [512], [512, 1, 1, 1]], ids=str)
def test_recurrent_layers(lengths):
    """The sizes are those of the smallest Qwen3.5, and of Granite 4.0 H Tiny."""
    draw = InputGenerator(dtypes.bfloat16, "")
    draw.normal = lambda *shape, scale=1, dtype=dtypes.bfloat16: unread(*shape, dtype=dtype)
    for name, arguments in {
        "gated_delta_rule": recurrent.delta_arguments(draw, lengths, 16, 16, 128, 128),
        "selective_scan": recurrent.scan_arguments(draw, lengths, 1, 48, 128, 64),
        "causal_conv1d": recurrent.conv_arguments(draw, lengths, 3328),
    }.items():
        assert fewest_tasks(name, **arguments) >= THREADS, name


def test_convolutions():
    for input, weight in [
        ((2, 320, 64, 64), (320, 320, 3, 3)),
        ((8, 3, 224, 224), (64, 3, 7, 7)),
        ((1, 192, 56, 56), (192, 1, 7, 7)),
    ]:
        tensors = {"input": unread(*input), "weight": unread(*weight), "bias": None}
        steps = {"stride": [1, 1], "padding": [weight[-1] // 2] * 2, "dilation": [1, 1]}
        groups = input[1] // weight[1]
        assert fewest_tasks("conv2d", **tensors, **steps, groups=groups) >= THREADS, input
