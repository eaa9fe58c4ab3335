"""Programs with no Python of their own. See program.cc."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import infini
from infini.core import settings
from infini.runtime import _launcher
from tests.support import cpp

HERE, PACKAGE = Path(__file__).parent, Path(infini.__file__).parent


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return cpp.build(tmp_path_factory.mktemp("program") / "program", HERE / "program.cc")


def test_it_needs_no_variable_and_ignores_the_current_folder(program, tmp_path):
    for module in ("numpy", "sysconfig", "infini"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit(9)")
    cache = f"INFINI_OPS_CACHE_DIR={settings.cache_directory()}"
    done = cpp.run("env", "-i", "-C", tmp_path, cache, program, "twice")
    assert (done.stdout, done.stderr) == ("right\nright\n", "")


def test_it_follows_the_preferred_order(program):
    done = cpp.run(program, "twice", INFINI_OPS_PREFER=8, INFINI_OPS_TRACE_CALLS=1)
    assert done.stdout == "right\nright\n"
    assert [
        json.loads(line.partition(" ")[2])["implementation"] for line in done.stderr.splitlines()
    ] == [8, 8]


def test_signals_locale_and_rounding_stay_the_programs_and_torch_lets_it_exit(program):
    done = cpp.run(program, "settings", LC_ALL="C.UTF-8", PYTHONFAULTHANDLER=1)
    assert (done.stdout, done.stderr) == ("buffered", "")


@pytest.mark.parametrize(
    "scenario", ["small_stack", "adversity", "threads", "forks", "exit_during_import"]
)
def test_a_scenario(scenario, program):
    assert cpp.run(program, scenario).stderr == ""


def test_a_destructor_and_another_thread_can_call_during_exit(program, tmp_path):
    done = cpp.run(program, "exit", status=3, INFINI_OPS_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr) == ("last", "")


def test_a_program_may_start_its_own_python_after_a_call(tmp_path):
    (tmp_path / "main.cc").write_text(
        """#include <Python.h>
        #include <base/relu.h>
        int main() {
          float x[] = {-1, -2};
          using infini::ops::Relu, infini::ops::Tensor;
          Relu::Call(Tensor(x, {1}), Tensor(x, {1}));
          if (x[0] != 0 || Py_IsInitialized()) return 1;
          Py_Initialize();
          if (PyRun_SimpleString("pass") || Py_FinalizeEx()) return 2;
          Relu::Call(Tensor(x, {2}), Tensor(x, {2}));
          return x[1] != 0;
        }"""
    )
    folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
    python = [f"{folder}/libpython{version}.so.1.0", f"-Wl,-rpath,{folder}"]
    source = [tmp_path / "main.cc", f"-isystem{sysconfig.get_path('include')}"]
    cpp.run(cpp.build(tmp_path / "main", *source, libraries=[*cpp.LIBRARIES, *python]))


def test_too_little_memory_for_numpy_is_an_exception(program):
    done = cpp.run("sh", "-c", 'ulimit -v 150000 && exec "$0" twice', program)
    assert [line[:6] for line in done.stdout.splitlines()] == ["silu: "] * 2


def failure(program, **variables):
    first, second = cpp.run(program, "twice", **variables).stdout.splitlines()
    assert first == second
    return first


def test_a_python_without_a_shared_library_is_explained(program, tmp_path):
    static = tmp_path / "python"
    static.write_text(
        f"#!{sys.executable} -IS\n"
        "import sys, sysconfig\n"
        f"sys.base_prefix = sysconfig.get_config_vars()['LIBDIR'] = {str(tmp_path)!r}\n"
        "exec(sys.argv[sys.argv.index('-c') + 1])\n"
    )
    static.chmod(0o755)
    message = failure(program, INFINI_OPS_PYTHON=static)
    assert message.startswith(f"silu: {sys.executable} has no shared library")
    assert "--enable-shared" in message


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"INFINI_OPS_PYTHON": "/absent"}, "cannot run /absent: No such file"),
        ({"INFINI_OPS_PYTHON": "true"}, "true is not Python 3."),
        ({"PYTHONHOME": "/absent"}, "failed to start"),
        ({"INFINI_OPS_OPS": "sliu"}, "INFINI_OPS_OPS: there is no operator 'sliu'"),
        ({"INFINI_OPS_THREADS": "many"}, "INFINI_OPS_THREADS needs a whole number"),
    ],
)
def test_a_python_that_cannot_serve_is_an_exception(variables, cause, program):
    assert cause in failure(program, **variables)


def rebuilt(folder, *flags, build=_launcher.BUILD):
    """Builds libinfiniops and the runtime, and returns the variables that put them to use."""
    common = ["gcc", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", *flags, *cpp.INCLUDE]
    common += [f"-DINFINI_BUILD={build}", f"-I{sysconfig.get_path('include')}"]
    runtime = ["-Wl,-soname,libinfini_runtime.so", *PACKAGE.glob("runtime/c/*.c"), "-lm"]
    cpp.run(*common, *runtime, "-o", folder / "libinfini_runtime.so")
    client = [*PACKAGE.glob("cpp/ops/*.c"), f"-L{folder}", "-linfini_runtime", "-lm"]
    cpp.run(*common, *client, "-o", folder / "libinfiniops.so")
    return {"LD_LIBRARY_PATH": folder, "INFINI_OPS_PYTHON": sys.executable}


def test_the_libraries_of_another_version_are_refused(program, tmp_path):
    assert "two versions of InfiniOps" in failure(program, **rebuilt(tmp_path, build=1))


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_eight_threads_under_a_sanitizer(sanitizer, tmp_path):
    """First with our libraries instrumented, and then with those that a user has."""
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    program = cpp.build(tmp_path / "program", HERE / "program.cc", *flags, compiler="g++")
    if b"FATAL: ThreadSanitizer" in subprocess.run([program, "none"], capture_output=True).stderr:
        pytest.skip("this kernel lays out memory in a way that ThreadSanitizer does not know")
    for variables in (rebuilt(tmp_path, *flags, "-g"), {}):
        assert cpp.run(program, "threads", **variables).stderr == ""
