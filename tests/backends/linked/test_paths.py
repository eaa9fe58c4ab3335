"""Libraries that are named by `path`, and how C is told from C++."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest

import infini
from infini import ops
from infini.backends.linked import location, providers, resolution
from infini.backends.linked.resolution import Kind
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT, compile_cpp

pytestmark = pytest.mark.usefixtures("nothing_compiled")


def declare(path, symbol="plainHasGil()", platform="cpu", returns="int", **others):
    library = path if isinstance(path, infini.Library) else infini.Library("acme", path=path)
    where = {"platform": platform, "slot": TEST_SLOT, "library": library}
    providers.PROVIDERS.pop(("mul", platform, TEST_SLOT), None)
    infini.link("mul", **where, symbol=symbol, returns=returns, **others)(lambda function: None)
    return resolution.resolve(providers.PROVIDERS["mul", platform, TEST_SLOT])


@pytest.fixture
def file(plain, tmp_path, monkeypatch):
    """An SDK as it is installed, in a folder whose name looks like a pattern."""
    home = tmp_path / "acme [1.0] $x*"
    (home / "lib").mkdir(parents=True)
    shutil.copy(plain, file := home / "lib/libacme.so.1.2")
    (home / "lib/libacme.so").symlink_to(file.name)
    (home / "lib/libacme.so.d").mkdir()
    for name, value in {"ACME_HOME": home, "HOME": home, "LD_LIBRARY_PATH": file.parent}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("ACME_SONAME", "libacme.so")
    monkeypatch.setenv("ACME_EMPTY", "")
    monkeypatch.chdir(home / "lib")
    return file


@pytest.mark.parametrize(
    "path",
    [
        "$ACME_HOME/lib/libacme.so",
        "${ACME_HOME}/l*/libacme.so*",
        Path("$ACME_HOME/lib/libacme.so"),
        "~/lib/libacme.so",
        "libacme.so",
        "$ACME_SONAME",
        ["$ACME_EMPTY/lib/libacme.so", "libabsent.so", "libacme.so.1.2"],
    ],
    ids=str,
)
def test_ways_to_name_a_file(file, path):
    assert declare(path)[:3] == (file, None, Kind.C)
    assert str(file) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("path", ["./libacme.so", Path("libacme.so"), "../lib/libacme.so", None])
def test_a_file_is_taken_from_where_it_was_declared(file, path, monkeypatch):
    library = infini.Library("acme", path=path or str(file))
    monkeypatch.chdir("/")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert declare(library)[:2] == (file, None)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/absent/libacme.so", "/absent/libacme.so is no file"),
        ("/absent/lib*.so", "no file matches /absent/lib*.so"),
        ("$ACME_EMPTY/lib/libacme.so", "the variable ACME_EMPTY is not set"),
        ("libabsent.so", "the loader does not find libabsent.so"),
        ("lib acme.so:libacme.so", "the loader does not find lib acme.so:libacme.so"),
        (["$ACME_UNSET/a.so", "/a.so"], "the variable ACME_UNSET is not set; /a.so is no file"),
    ],
)
def test_an_absent_library_is_inactive(file, path, reason):
    assert declare(path)[:2] == (None, reason)
    assert TEST_SLOT not in ops.Mul.active_implementation_indices("cpu")
    with pytest.raises(ValueError, match=r"slot 30 \(acme\) is inactive: "):
        ops.mul(np.ones(1), np.ones(1), implementation_index=TEST_SLOT)


def test_several_files_and_one_that_is_no_library(file):
    (other := file.with_name("libacme.so.2")).write_text("INPUT(libacme.so.1)")
    assert declare("$ACME_HOME/lib/libacme.so.*").reason.endswith(f": {file}, {other}")
    assert "cannot be read as a shared object" in declare(other).reason


def test_dependencies_and_a_soname_that_is_already_loaded(tmp_path):
    soname = f"libdriver-{tmp_path.name}.so"
    driver = tmp_path / "hidden" / soname
    compile_cpp(driver, 'extern "C" int start() { return 1; }', "-shared", f"-Wl,-soname,{soname}")
    source = 'extern "C" { int start(); int run() { return start(); } }'
    sdk = compile_cpp(tmp_path / "libsdk.so", source, "-shared", driver)
    assert (
        declare(sdk, "run()").reason == f"libsdk.so needs {soname}, which the loader does not find"
    )
    assert declare(sdk, "run()", "moore").reason is None  # An image is built with no driver.
    assert declare(soname, "start()").file is None
    ctypes.CDLL(str(driver))
    location.locate.cache_clear()
    assert declare(soname, "start()")[:2] == (driver, None)
    assert declare(sdk, "run()").reason is None
    assert "does not export start()" in declare(sdk, "start()").reason


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    source = """
    namespace at { class Tensor; }
    enum Mode {};
    void both(float*) {}
    void only_cpp(float*) {}
    extern "C" { void both(int) {} void takes_tensor(at::Tensor&) {} void takes_enum(Mode) {} }"""
    return compile_cpp(tmp_path_factory.mktemp("mixed") / "libmixed.so", source, "-shared")


@pytest.mark.parametrize(
    ("symbol", "kind"),
    [("both(int)", Kind.C), ("both(float*)", Kind.CPP), ("only_cpp(float*)", Kind.CPP)],
)
def test_the_file_says_whether_a_function_is_c(mixed, symbol, kind):
    assert declare(mixed, symbol).kind is kind


@pytest.mark.parametrize(
    ("symbol", "others", "reason"),
    [
        (["both(int)", "only_cpp(float*)"], {}, "function only_cpp; the nearest are: only_cpp(f"),
        (
            ["bothh(int)"],
            {},
            "libmixed.so does not export the C function bothh; the nearest are: b",
        ),
        ("both(int)", {"returns": "status", "error_text": "why(int)"}, "the C function why"),
        ("bothh(int)", {}, "libmixed.so does not export bothh(int); the nearest are: both"),
        ("takes_tensor(at::Tensor&)", {}, "takes_tensor is a C function, so `symbol` needs a C t"),
        ("takes_enum(Mode)", {"headers": ["a.h"]}, "in place of 'Mode': a number or a pointer"),
    ],
)
def test_a_function_that_cannot_be_called(mixed, symbol, others, reason):
    assert reason in declare(mixed, symbol, **others).reason


def test_what_needs_torch_says_so(mixed):
    program = f"""if True:
    import infini, infini.cli
    library = infini.Library("mixed", path={str(mixed)!r})
    where = dict(platform="cpu", slot=20)
    infini.link("mul", **where, library=library, symbol="both(float*)", returns="void")(lambda f: 0)
    infini.link("add", **where, tensors="torch")(lambda out: None)
    infini.link("relu", **where)(lambda out: None)
    infini.cli.main(["link"])"""
    output, _ = support.run_python(support.processes.WITHOUT_TORCH + program)
    lines = {line.split()[1]: line.split(None, 4)[4] for line in output.splitlines()}
    assert lines["mul"].startswith("inactive: a C++ function needs the package torch")
    assert lines["add"].startswith("inactive: it needs the package torch")
    assert lines["relu"] == "__main__.<lambda>"
