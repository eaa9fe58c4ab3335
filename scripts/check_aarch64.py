"""Runs tests on emulated AArch64 processors, in the Python that aarch64.py sets up."""

import argparse
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aarch64

# Each target's processor, and the value of INFINI_OPS_CPU that it needs there.
PROCESSORS = {
    "neon": ("cortex-a53", ""),
    "neon-dotprod": ("neoverse-n1", ""),
    "neon-i8mm": ("max", "neon-i8mm"),
    "neon-bf16": ("max", ""),
}
# Under QEMU each plugin takes seconds to load. The tests use a marker of xdist's.
PYTEST = "-m pytest -q --tb=short -p no:cacheprovider -p xdist.plugin -p tests.aarch64.plugin"


class Run(NamedTuple):
    title: str
    target: str
    arguments: str


CHECKS = "--noconftest tests/aarch64/checks.py"
CASES = "tests/backends/test_cases.py"
MATH = "tests/jit/test_math.py tests/jit/test_accuracy.py tests/backends/test_subnormals.py"
THREADS = "tests/runtime/test_threads.py"
# The operators whose kernels differ from one target to another.
PRODUCTS = "linear or matmul or gemm or scaled_mm or conv or fused_moe or attention or attn"

# The longest come first, so that the cores finish together.
SHORT = [
    Run("operators", "neon-bf16", f"{CASES} -k 'test_torch_tensors and bfloat16'"),
    Run(
        "math and runtime",
        "neon-dotprod",
        f"{MATH} tests/runtime/test_c_runtime.py tests/runtime/test_launcher.py "
        f"{THREADS}::test_the_count_follows_torch_unless_it_is_set "
        f"{THREADS}::test_the_callers_floating_point_mode_is_kept_and_does_not_matter",
    ),
    Run("model", "neon-dotprod", CHECKS),
    Run("model", "neon-i8mm", f"{CHECKS} -k 'target or q4_0'"),
    Run("model", "neon", f"{CHECKS} -k 'target or q4_0'"),
    Run("choice", "neon-bf16", f"{CHECKS} -k target"),
]
FULL = [
    Run("operators", "neon-bf16", CASES),
    Run("runtime", "neon-dotprod", "tests/runtime"),
    *(
        Run("products", target, f"{CASES} -k 'test_torch_tensors and ({PRODUCTS})'")
        for target in ("neon", "neon-dotprod", "neon-i8mm")
    ),
    Run("math", "neon", f"{MATH} tests/jit/test_language.py tests/jit/test_images.py"),
    Run("math", "neon-bf16", MATH),
    *(Run("model", target, CHECKS) for target in PROCESSORS),
]


def passes(run):
    cpu, cap = PROCESSORS[run.target]
    variables = aarch64.variables(cpu) | {
        "INFINI_OPS_CPU": cap,
        "EXPECTED_TARGET": run.target,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # The runs fill the cores, so a spinning thread only delays the one that it waits for.
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [aarch64.BIN / "python", *shlex.split(f"{PYTEST} {run.arguments}")],
        cwd=aarch64.COPY,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        outcome = f"FAILED with status {done.returncode}\n{done.stdout}"
    else:
        outcome = done.stdout.splitlines()[-1]
    print(f"{run.title}, {run.target} on {cpu}: {outcome}", flush=True)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="the few minutes that CI runs")
    parser.add_argument("--only", default="", metavar="WORD", help="in a run's title or target")
    options = parser.parse_args()
    runs = SHORT if options.short else FULL
    if not (runs := [run for run in runs if options.only in f"{run.title}, {run.target}"]):
        parser.error(f"no run has {options.only!r} in its title or target")
    aarch64.set_up()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if failures := list(pool.map(passes, runs)).count(False):
            sys.exit(f"{failures} of {len(runs)} runs failed")


if __name__ == "__main__":
    main()
