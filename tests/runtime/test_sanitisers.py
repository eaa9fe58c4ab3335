"""The launcher's tests again, on a launcher built with AddressSanitizer and UBSan."""

import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import run_python

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "src/infini/runtime"
TESTS = [
    str(HERE / f"test_{name}.py")
    for name in (
        "launcher",
        "arguments",
        "plans",
        "run_calls",
        "record",
        "profiler",
        "lifetimes",
        "threads",
    )
]

CHILD = """
import contextlib, importlib.util, sys, pytest

name, path, *tests = {arguments!r}
spec = importlib.util.spec_from_file_location(name, path)
sys.modules[name] = importlib.util.module_from_spec(spec)
from infini import ops
assert type(ops.add) is sys.modules[name].Operator

class InThisProcess:
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "run_python" not in item.function.__code__.co_names]

with contextlib.redirect_stdout(sys.stderr):
    options = ["-q", "--capture=no", "-p", "no:cacheprovider"]
    options += ["-k", "not many_shapes and not assertion"]
    sys.exit(pytest.main([*options, *tests], [InThisProcess()]))
"""


def cc(*arguments):
    return subprocess.check_output(["cc", *map(str, arguments)], text=True).strip()


@pytest.mark.slow
def test_the_launcher_under_sanitisers(tmp_path):
    launcher = tmp_path / "_launcher.so"
    cc(
        *("-std=gnu11", "-O1", "-g", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
        *("-I", sysconfig.get_path("include"), "-I", np.get_include()),
        *("-o", launcher, *SOURCES.glob("*/*.c"), "-ldl", "-lm", "-lpthread"),
    )
    # The runtime wraps the throwing of C++ exceptions only if that library is there as it starts.
    runtimes = [cc(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")]
    _, report = run_python(
        CHILD.format(arguments=["infini.runtime._launcher", str(launcher), *TESTS]),
        LD_PRELOAD=" ".join(runtimes),
        PYTHONMALLOC="malloc",  # Python's own allocator would hide its blocks' ends.
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        # Python and torch free little at exit, so leaks are left to scripts/soak.py.
        ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=1:malloc_context_size=5",
        UBSAN_OPTIONS="print_stacktrace=1",
    )
    assert int(re.search(r"(\d+) passed", report)[1]) > 100
