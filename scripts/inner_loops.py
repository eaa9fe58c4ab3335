"""Compiles the inner loops of products for processors that are not at hand, and has `llvm-mca`
estimate their cycles. Its models know the pipelines, and take every load to hit L1.

"Of peak" is the rate of the loop's multiplying instruction over that of a loop with nothing else.
"""

import argparse
import re
import subprocess
from typing import NamedTuple
from unittest import mock

import numpy as np

import infini
from infini import conformance, jit
from infini.backends import REGISTRY
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.jit import compiler
from infini.jit.kernel import Compiled
from infini.jit.targets import TARGETS

CORES = {
    "neoverse-v1": "neon-bf16",
    "neoverse-v2": "neon-bf16",
    "alderlake": "avx-vnni",
    "neoverse-n1": "neon-dotprod",
    "cortex-a72": "neon",
}
"""LLVM's name for each, and the target that it gets."""
TOKENS = {"decode": 1, "prefill": 128}
WORK = [
    *(f"{format} {stage}" for format in ("q4_0", "q4_k", "q8_0", "bf16") for stage in TOKENS),
    "int8 matrices",
    "bfloat16 matrices",
    "float32 matrices",
    "float32 attention",
    "bfloat16 attention",
]
PRODUCTS = {
    "smmla": 32,
    "sdot": 16,
    "smull": 8,
    "bfmmla": 16,
    "bfdot": 8,
    "fmla": 4,
    "vpdpbusd": 32,
    "vfmadd": 8,
}
"""What each instruction multiplies. Where a kernel has several, the first counts."""
_ITERATIONS = 100
_SPILL = re.compile(r"\bst[rp]\t[qd].*\[sp\b|%[xyz]mm\d+, -?\d*\(%rsp\)")


class Loop(NamedTuple):
    instruction: str
    lines: list[str]

    @property
    def multiplies(self) -> list[str]:
        return [line for line in self.lines if self.instruction in line]

    @property
    def spills(self) -> list[str]:
        """The instructions that put a vector on the stack."""
        return list(filter(_SPILL.search, self.lines))


def call_of(work: str) -> tuple[str, dict[str, object]]:
    kind, stage = work.split()
    if stage == "attention":
        heads = np.ones((1, 2, 256, 128), getattr(dtypes, kind).numpy)
        return "scaled_dot_product_attention", dict.fromkeys(("query", "key", "value"), heads)
    if stage in TOKENS:
        dtype = dtypes.bfloat16.numpy if kind == "bf16" else np.float32
        tokens = np.ones((TOKENS[stage], 256), dtype)
        weight = infini.quantize(np.ones((256, 256), np.float32), kind)
        return "quantized_linear", {"input": tokens, "weight": weight}
    matrix = np.ones((256, 256), getattr(dtypes, kind).numpy)
    if kind != "int8":
        return "linear", {"input": matrix, "weight": matrix}
    scale, out = np.ones(1, np.float32), np.empty((256, 256), np.float16)
    operands = {"a": matrix, "b": matrix.T, "scale_a": scale, "scale_b": scale, "bias": None}
    return "cutlass_scaled_mm", {**operands, "out_dtype": out.dtype, "out": out}


def assembly_of(work: str, target: jit.Target) -> str:
    """That of the call's last kernel, which multiplies."""
    (name, arguments), noted = call_of(work), []

    def note(kernel: jit.Kernel, variant: object, _: jit.Target) -> Compiled:
        noted.append((kernel, variant))
        return Compiled(0, 0)

    native = next(REGISTRY.implementations(CONTRACTS[name], platforms.CPU))
    with mock.patch.object(jit.Kernel, "compiled", note), jit.using_target(target):
        native.plan(conformance.bound(CONTRACTS[name], arguments))
    kernel, variant = noted[-1]
    return compiler.assembly(kernel.trace(variant, target)[0], target)


def inner_loop(work: str, target: jit.Target) -> Loop:
    """The stretch between two labels that has the most multiplies, weighted by their share."""
    assembly = assembly_of(work, target)
    instruction = next(name for name in PRODUCTS if name in assembly)
    blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.M)
    block = max(blocks, key=lambda block: block.count(instruction) ** 2 / len(block))
    return Loop(instruction, re.findall(r"^\t([a-z{].*)", block, re.M))


def cycles(lines: list[str], core: str, command: str) -> float:
    triple = TARGETS[CORES[core]].triple
    flags = f"-mtriple={triple}", f"-mcpu={core}", f"-iterations={_ITERATIONS}"
    report = subprocess.check_output([command, *flags], input="\n".join(lines), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / _ITERATIONS


def peak(loop: Loop, core: str, command: str) -> float:
    """The cycles that one multiply takes, among others that do not wait for it."""
    model = loop.multiplies[0]
    if TARGETS[CORES[core]].architecture == "x86_64":
        name = model.rpartition("\t")[0]
        lines = [f"{name} %ymm14, %ymm15, %ymm{n}" for n in range(14)]
    else:
        sources = re.sub(r"\bv\d+\.", "v31.", model)
        lines = [sources.replace("v31.", f"v{n}.", 1) for n in range(28)]
    return cycles(lines, core, command) / len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cores", nargs="*", metavar="core", help=f"of {', '.join(CORES)}")
    parser.add_argument("--llvm-mca", default="llvm-mca", help="the command, of a recent LLVM")
    parser.add_argument("--work", default="", help="a pattern for the rows")
    parser.add_argument("--assembly", action="store_true", help="print each loop too")
    options = parser.parse_args()
    print("| Core | Work | Instruction | Spills | Cycles | Products a cycle | Of peak |")
    print("| --- " * 7 + "|")
    for core in options.cores or CORES:
        for work in filter(re.compile(options.work).search, WORK):
            loop = inner_loop(work, TARGETS[CORES[core]])
            taken, count = cycles(loop.lines, core, options.llvm_mca), len(loop.multiplies)
            rate = count * PRODUCTS[loop.instruction] / taken
            share = count * peak(loop, core, options.llvm_mca) / taken
            print(
                f"| {core} | {work} | {count} `{loop.instruction}` | {len(loop.spills)} "
                f"| {taken:.0f} | {rate:.0f} | {share:.0%} |"
            )
            if options.assembly:
                print(*loop.lines, sep="\n")


if __name__ == "__main__":
    main()
