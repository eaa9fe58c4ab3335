"""Runs tests on emulated AArch64 processors, in the Python that aarch64.py sets up."""

import argparse
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aarch64

# The target that each processor has to get, unless INFINI_OPS_CPU names a lesser one.
BEST = {"cortex-a53": "neon", "neoverse-n1": "neon-dotprod", "max": "neon-bf16"}
# Under QEMU each plugin takes seconds to load.
PYTEST = "-m pytest -q --tb=short -p no:cacheprovider -p tests.aarch64.plugin"


class Run(NamedTuple):
    title: str
    cpu: str
    arguments: str
    cap: str = ""

    @property
    def target(self):
        return self.cap or BEST[self.cpu]

    def __str__(self):
        return f"{self.title}, {self.target} on {self.cpu}"


CHECKS = "--noconftest tests/aarch64/checks.py"
CASES = "tests/backends/test_cases.py"
MATH = "tests/jit/test_math.py tests/jit/test_accuracy.py tests/backends/test_subnormals.py"
JIT = "tests/jit/test_language.py tests/jit/test_images.py"
THREADS = "tests/runtime/test_threads.py"
# The operators whose kernels differ from one target to another.
PRODUCTS = "linear or matmul or gemm or scaled_mm or conv or fused_moe or attention or attn"
PRODUCT_CASES = f"{CASES} -k 'test_torch_tensors and ({PRODUCTS})'"

# The longest come first, so that the cores finish together.
SHORT = [
    Run("operators", "max", f"{CASES} -k 'test_torch_tensors and bfloat16'"),
    Run(
        "math and runtime",
        "neoverse-n1",
        f"{MATH} tests/runtime/test_c_runtime.py tests/runtime/test_launcher.py "
        f"{THREADS}::test_the_count_follows_torch_unless_it_is_set "
        f"{THREADS}::test_the_callers_floating_point_mode_is_kept_and_does_not_matter",
    ),
    Run("model", "neoverse-n1", CHECKS),
    Run("model", "max", f"{CHECKS} -k 'target or q4_0'", cap="neon-i8mm"),
    Run("model", "cortex-a53", f"{CHECKS} -k 'target or q4_0'"),
    Run("choice", "max", f"{CHECKS} -k target"),
]
# This torch needs more than Cortex-A53 has, so only the checks that do without it run there.
FULL = [
    Run("runtime", "neoverse-n1", "tests/runtime"),
    Run("operators", "max", CASES),
    Run("products", "neoverse-n1", PRODUCT_CASES, cap="neon"),
    Run("products", "neoverse-n1", PRODUCT_CASES),
    Run("products", "max", PRODUCT_CASES, cap="neon-i8mm"),
    Run("math", "neoverse-n1", f"{MATH} {JIT}"),
    Run("math", "max", MATH),
    Run("model", "max", CHECKS, cap="neon-i8mm"),
    *(Run("model", cpu, CHECKS) for cpu in BEST),
]


def passes(run):
    variables = aarch64.variables(run.cpu) | {
        "INFINI_OPS_CPU": run.cap,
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
    print(f"{run}: {outcome}", flush=True)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="the few minutes that CI runs")
    parser.add_argument(
        "--only", default="", metavar="WORD", help="in a run's title, target or processor"
    )
    options = parser.parse_args()
    runs = SHORT if options.short else FULL
    if not (runs := [run for run in runs if options.only in str(run)]):
        parser.error(f"no run has {options.only!r} in its title, target or processor")
    aarch64.set_up()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if failures := list(pool.map(passes, runs)).count(False):
            sys.exit(f"{failures} of {len(runs)} runs failed")


if __name__ == "__main__":
    main()
