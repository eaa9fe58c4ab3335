"""Kernels that are linked with no help from LLVM."""

import ctypes
import mmap
import struct

import pytest

from infini.core import dtypes
from infini.jit import compiler, images
from infini.jit.kernel import Kernel
from infini.jit.targets import TARGETS
from infini.jit.trace import ENTRY_POINT
from tests.support.operators import check_on_arrays, forget_plans


@pytest.fixture
def linking_images(monkeypatch):
    blocks = []

    def link(name, code):
        image, entry = images.flatten(code)
        block = mmap.mmap(-1, len(image), prot=mmap.PROT_READ | mmap.PROT_WRITE)
        block.write(image)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        runnable = mmap.PROT_READ | mmap.PROT_EXEC
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), len(image), runnable)
        blocks.append(block)
        return address + entry

    def compiled(kernel, variant, target, usual=Kernel.compiled):
        return usual(Kernel(kernel._function), variant, target)

    monkeypatch.setattr(compiler, "link", link)
    monkeypatch.setattr(compiler, "_addresses", {})
    monkeypatch.setattr(Kernel, "compiled", compiled)
    forget_plans()
    yield blocks
    forget_plans()


@pytest.mark.parametrize("name", ["gelu", "rms_norm"])
def test_an_image_runs_as_the_kernel_does(name, linking_images):
    check_on_arrays(name, dtypes.bfloat16)
    assert linking_images


def object_code(body, target, *declarations):
    function = f"define i32 @{ENTRY_POINT}(ptr %words) nounwind {{\n{body}\n}}"
    triple = f'target triple = "{TARGETS[target].triple}"'
    return compiler.object_code("\n".join([triple, function, *declarations]), TARGETS[target])


@pytest.mark.parametrize(("lanes", "shift"), [(2, 3), (4, 4)])
def test_an_aarch64_load_reaches_its_constant_on_a_later_page(lanes, shift):
    numbers = [0x12345678 + 977 * lane for lane in range(lanes)]
    constant = ", ".join(f"i32 {number}" for number in numbers)
    body = f"""
      %x = load volatile <{lanes} x i32>, ptr %words
      %y = mul <{lanes} x i32> %x, <{constant}>
      store volatile <{lanes} x i32> %y, ptr %words
      {"store volatile i32 0, ptr %words " * 5500}
      ret i32 0"""
    image, _ = images.flatten(object_code(body, "neon"))
    words = struct.unpack_from("<8I", image)
    (adrp,) = (word for word in words if word & 0x9F000000 == 0x90000000)
    loads = (word for word in words if word & 0x3F400000 == 0x3D400000 or word >> 22 == 0xF7)
    (load,) = (word for word in loads if word >> 5 & 31 == adrp & 31)
    page = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
    assert page == 5
    address = (page << 12) + ((load >> 10 & 0xFFF) << shift)
    assert list(struct.unpack_from(f"<{lanes}I", image, address)) == numbers


def test_a_call_out_of_a_kernel_is_refused():
    code = object_code("%r = call i32 @absent()\nret i32 %r", "x86-64", "declare i32 @absent()")
    with pytest.raises(NotImplementedError, match="symbol outside"):
        images.flatten(code)
