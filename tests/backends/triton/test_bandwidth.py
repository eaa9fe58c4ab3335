"""What the kernels that memory limits compile to, at a language model's sizes."""

import re

import numpy as np
import pytest

from infini import conformance
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.triton_targets import TARGETS, compile_call, launches
from tests.support.triton_workers import compiling


def empty(*shape, dtype=dtypes.bfloat16.numpy):
    """Aligned as torch's tensors are, and never touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


def rows(tokens, *names, width=4096, **others):
    return {**{name: empty(tokens, width) for name in names}, **others}


def rotary(tokens, is_neox):
    heads = empty(tokens, 48, 128)
    return {
        "positions": empty(tokens, dtype=np.int64),
        "cos_sin_cache": empty(8192, 128),
        "query": heads[:, :32],
        "key": heads[:, 32:40],
        "head_size": 128,
        "is_neox": is_neox,
    }


def cache_write(tokens):
    return {
        **{name: empty(tokens, 8, 128) for name in ("key", "value")},
        **{name: empty(300, 16, 8, 128) for name in ("key_cache", "value_cache")},
        **{name: empty(1, dtype=np.float32) for name in ("k_scale", "v_scale")},
        "slot_mapping": empty(tokens, dtype=np.int64),
        "kv_cache_dtype": "auto",
    }


CALLS = {
    "add": lambda n: rows(n, "input", "other", "out", width=4099),
    "silu_and_mul": lambda n: rows(n, "input", width=2 * 14336, out=empty(n, 14336)),
    "cast": lambda n: rows(n, "input", out=empty(n, 4096, dtype=np.float16)),
    "embedding": lambda n: rows(n, "out", input=empty(n, dtype=np.int64), weight=empty(9, 4096)),
    "rms_norm": lambda n: {
        "input": empty(n, 48, 128)[:, :32],
        "weight": empty(128),
        "out": empty(n, 32, 128),
    },
    "fused_add_rms_norm": lambda n: rows(n, "input", "residual", weight=empty(4096), epsilon=0.1),
    "layer_norm": lambda n: rows(n, "input", "out", width=20480, eps=0.1),
    "softmax": lambda n: rows(n, "input", "out", dim=-1),
    "causal_softmax": lambda n: rows(n, "input", "out", width=4096 + 16 * n),
    "rotary_embedding": lambda n: rotary(n, is_neox=True),
    "rotary_embedding, adjacent": lambda n: rotary(n, is_neox=False),
    "reshape_and_cache_flash": cache_write,
}
SMALL_TABLES = {"rms_norm": ".b16", "rotary_embedding, adjacent": ".v2.b32"}
"""The loads of a head's weights or angles, which the threads of a program share out."""


def compiled(label, tokens, target="sm_90"):
    (kernel,) = compile_call(label.partition(",")[0], CALLS[label](tokens), target)
    return kernel


@pytest.mark.parametrize("label", CALLS)
@compiling
def test_loads_and_stores_have_128_bits(label):
    ptx = compiled(label, 4096).asm["ptx"]
    loads, stores = (set(re.findall(rf"\b{kind}\.global(\S+)", ptx)) for kind in ("ld", "st"))
    tail = {".b16"} if "_map_elements" in ptx else set()
    assert stores - tail == {".v4.b32"}
    assert loads - tail - {".b64", SMALL_TABLES.get(label)} == {".v4.b32"}  # `.b64` is an index.


@pytest.mark.parametrize("label", CALLS)
@compiling
def test_a_new_token_count_needs_no_new_kernel(label):
    assert len({compiled(label, tokens).hash for tokens in (4096, 1, 2, 16, 77)}) == 1


@pytest.mark.parametrize(
    "name",
    [
        "embedding",
        "quantized_embedding",
        "rotary_embedding",
        "reshape_and_cache_flash",
        "flash_attn_varlen_func",
        "flash_attn_with_kvcache",
        "sample_tokens",
        "chain_speculative_sampling",
    ],
)
@compiling
def test_indices_at_any_address_cost_no_wide_loads(name):
    cases = conformance.cases(CONTRACTS[name], dtypes.bfloat16)
    indices = [
        (tensor.name, place in launch.aligned_places())
        for case in cases
        for launch in launches(name, case.arguments)
        for place, tensor, _ in launch.addresses
        if tensor.argument.form and tensor.argument.form[0] in (dtypes.int32, dtypes.int64)
        if tensor.name != "weight.order" and launch.kernel.__name__ != "_map_elements"
    ]
    assert indices
    assert not {name for name, is_assumed_aligned in indices if is_assumed_aligned}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@compiling
def test_rotary_sections_compile(target):
    sections = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    arguments = rotary(5, is_neox=True) | sections | {"positions": np.zeros((3, 5), np.int64)}
    compile_call("rotary_embedding", arguments, target)


@pytest.mark.parametrize("target", TARGETS)
@compiling
def test_the_forms_that_the_usual_cases_do_not_reach(target):
    """float8 from float64, a line longer than a program, and 64-bit offsets."""
    quantised = {
        **cache_write(3),
        **{name: empty(3, 8, 128, dtype=np.float64) for name in ("key", "value")},
        "key_cache": empty(4, 8, 8, 16, 16, dtype=np.uint8),
        "value_cache": empty(4, 8, 128, 16, dtype=np.uint8),
        "kv_cache_dtype": "fp8",
    }
    compile_call("reshape_and_cache", quantised, target)
    far_apart = np.lib.stride_tricks.as_strided(empty(128256), (3, 128256), (2**33, 2))
    (kernel,) = compile_call("softmax", {"input": far_apart, "dim": 1}, target)
    assert re.search(r"tt\.make_range.*\n(.*\n)*.*arith\.extsi", kernel.asm["ttir"])
