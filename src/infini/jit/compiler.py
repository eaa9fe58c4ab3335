"""Compiles LLVM IR to machine code in this process. No other module imports LLVM's compiler."""

import ctypes
import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

from infini.core import cache, memory, settings
from infini.core.settings import Debug
from infini.jit.exclusive import exclusive
from infini.jit.targets import Target
from infini.jit.trace import ENTRY_POINT

# The cache key includes one of these descriptions, so update them when `_optimised` changes.
_PIPELINE = "O2 without loop transformations"
_CHECKED_PIPELINE = "sroa, instcombine, simplifycfg"

_BYTES_PER_CHARACTER = 64
"""The memory to require per character of IR: twice what LLVM uses for a large module."""

_addresses: dict[str, int] = {}
_library_numbers = itertools.count()


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


def _immortal(resource: Any) -> Any:
    """Keeps llvmlite from freeing the resource at shutdown, when finalisers may call kernels."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    target = _llvm().Target.from_triple(triple)
    machine = target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
    return _immortal(machine)


@functools.cache
def _linker() -> Any:
    return _immortal(_llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True))


def _optimised(module: str, target: Target) -> tuple[Any, Any]:
    memory.require(len(module) * _BYTES_PER_CHARACTER, "to compile a kernel")
    llvm, machine = _llvm(), _machine(target.triple, target.llvm_cpu, target.llvm_features)
    parsed = llvm.parse_assembly(module, llvm.create_context())
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # LLVM's vectorisers and unrolling are off, because kernels do both explicitly.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    passes = _few_passes() if target.checked else builder.getModulePassManager()
    passes.run(parsed, builder)
    return machine, parsed


def _few_passes() -> Any:
    """Returns cheap passes for checked kernels, since O2 is slow on the exits of bounds checks."""
    passes = _llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@exclusive
def assembly(module: str, target: Target) -> str:
    machine, parsed = _optimised(module, target)
    return str(machine.emit_assembly(parsed))


@exclusive
def object_code(module: str, target: Target) -> bytes:
    machine, parsed = _optimised(module, target)
    return bytes(machine.emit_object(parsed))


@exclusive
def load(name: str, module: str, target: Target) -> int:
    """Compiles the module, or loads it from the cache, and returns the address of its entry point.
    The address stays valid for the life of the process."""
    version = _llvm().llvm_version_info
    pipeline = _CHECKED_PIPELINE if target.checked else _PIPELINE
    key = cache.key_of(version, pipeline, target.llvm_cpu, target.llvm_features, module)
    if key not in _addresses:
        started = time.perf_counter()
        code = cached = cache.read(key)
        if code is None:
            code = object_code(module, target)
            cache.write(key, code)
        _addresses[key] = link(name, code)
        verb = "loaded" if cached else "compiled"
        _report(f"{verb} {name} in {(time.perf_counter() - started) * 1e3:.0f} ms", module, target)
    return _addresses[key]


def _link_here(name: str, code: bytes) -> int:
    library = _llvm().JITLibraryBuilder().add_object_img(code).export_symbol(ENTRY_POINT)
    try:
        linked = library.link(_linker(), f"{name}-{next(_library_numbers)}")
    except RuntimeError as error:
        raise RuntimeError(f"the kernel {name} has an unresolved symbol: {error}") from None
    return int(_immortal(linked)[ENTRY_POINT])


link: Callable[[str, bytes], int] = _link_here
"""Links object code and returns its entry point's address. A process that makes plans for another
process replaces this function."""


def _report(event: str, module: str, target: Target) -> None:
    level = settings.debug_level()
    if level >= Debug.COMPILES:
        print(f"[INFINI_OPS_DEBUG] {event} for {target.name}", file=sys.stderr)
    if level >= Debug.IR:
        print(module, file=sys.stderr)
    if level >= Debug.ASSEMBLY:
        print(assembly(module, target), file=sys.stderr)
