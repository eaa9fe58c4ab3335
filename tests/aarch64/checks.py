"""What only `scripts/check_aarch64.py` runs. None of it imports torch, which QEMU makes slow."""

import os
import platform

import numpy as np
import pytest

import infini
from infini import jit, ops
from infini.jit import compiler
from tests.aarch64 import native_llvm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_processor_gets_its_target():
    assert platform.machine() == "aarch64"
    assert jit.current_target().name == os.environ["EXPECTED_TARGET"]


def test_llvm_on_aarch64_makes_the_code_that_the_hosts_does(monkeypatch, tmp_path):
    on_host, pairs = compiler.object_code, []

    def compile_on_both(module, target):
        pairs.append((native_llvm.compile_here(module, target), on_host(module, target)))
        return pairs[-1][0]

    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "object_code", compile_on_both)
    x = np.linspace(-8, 8, 1001, dtype=np.float32)
    np.testing.assert_allclose(ops.sigmoid(x), 1 / (1 + np.exp(-x.astype(np.float64))), 1e-6)
    assert pairs
    assert all(emulated == native for emulated, native in pairs)


@pytest.mark.parametrize("quantize", [None, "q4_0"], ids=["bfloat16", "q4_0"])
def test_a_real_model_counts(quantize):
    """transformers gives these tokens in float32, also after `gguf` has rounded the layers' weights
    to Q4_0. Each leads the next best by more than 0.6."""
    llm = infini.LLM(MODEL, dtype="bfloat16", quantize=quantize)
    (result,) = llm.generate("one, two, three,", max_tokens=4, temperature=0)
    assert (result.token_ids, result.text) == ([1876, 28, 2531, 28], " four, five,")
