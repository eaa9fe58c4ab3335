"""What we ask of the allocator stays within what the program has allowed."""

import mmap
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from infini import ops
from infini.core import memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")

IS_MAPPED = """
import ctypes
from infini.core import memory

memory.keep_some_freed_memory()
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
print(bool(ctypes.c_size_t.from_address(malloc(24 << 20) - 8).value & 2))
"""


@pytest.mark.parametrize("settings", [{}, {"MALLOC_MMAP_THRESHOLD_": "65536"}])
def test_large_blocks_come_from_the_heap_unless_the_program_has_set_a_limit(settings):
    printed = subprocess.check_output([sys.executable, "-c", IS_MAPPED], env=os.environ | settings)
    assert printed.decode().strip() == str(bool(settings))


@pytest.mark.parametrize(("mebibytes", "is_advised"), [(31, False), (32, True)])
def test_only_an_output_with_its_own_mapping_asks_for_huge_pages(
    mebibytes, is_advised, monkeypatch
):
    asked = []
    monkeypatch.setattr(memory, "prefer_huge_pages", lambda *span: asked.append(span))
    out = ops.silu(torch.zeros(mebibytes * memory.MIB // 4))
    assert asked == [(out.data_ptr(), out.nbytes)] * is_advised


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it needs huge pages"
)
@pytest.mark.parametrize(("setting", "is_advised"), [("1", True), ("0", False)])
def test_huge_pages_follow_torchs_switch(setting, is_advised, monkeypatch):
    def advised():
        return Path("/proc/self/smaps").read_text().count(" hg")

    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", setting)
    monkeypatch.setattr(memory, "_madvise", memory._madvise.__wrapped__)
    block = torch.frombuffer(mmap.mmap(-1, 4 * memory.MIB), dtype=torch.uint8)
    before = advised()
    memory.prefer_huge_pages(block.data_ptr(), block.nbytes)
    assert advised() - before == is_advised
