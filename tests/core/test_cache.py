"""The code cache on disk."""

import errno
import os
import re
import textwrap

import pytest

from infini.core import cache
from infini.jit import compiler
from infini.jit.targets import host_targets
from tests.support.processes import finish, run_python, start_python

CALL = "import numpy, infini; print(infini.ops.mul(numpy.full(9, 3.0), numpy.full(9, 4.0)).sum())"


def test_processes_share_entries_and_rebuild_damaged_ones(tmp_path):
    variables = {"INFINI_OPS_CACHE_DIR": tmp_path / "cache", "INFINI_OPS_DEBUG": 1}
    racers = [start_python(CALL, **variables) for _ in range(4)]
    assert [finish(racer)[0] for racer in racers] == ["108.0"] * 4
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    assert "loaded mapping._map_elements" in run_python(CALL, **variables)[1]
    for damaged in (whole[:-20], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        entry.write_bytes(damaged)
        output, errors = run_python(CALL, **variables)
        assert (output, entry.read_bytes()) == ("108.0", whole)
        assert "compiled mapping._map_elements" in errors


OBSTACLES = {
    "File exists": "os.rmdir(folder); open(folder, 'w').close()",
    "no home directory": """
        for name in ("INFINI_OPS_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
    """,
    # Permissions would not stop root.
    "Read-only file system": """
        def read_only(path, flags, *rest, opener=os.open, **options):
            if flags & os.O_CREAT:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return opener(path, flags, *rest, **options)
        os.open = read_only
    """,
    "File too large": "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",  # As a full disk.
    "other users can write": "os.chmod(folder, 0o777)",
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_kernels_compile_in_memory_with_one_warning(reason, tmp_path):
    (folder := tmp_path / "cache").mkdir()
    code = f"import errno, os, pwd, resource; folder = {str(folder)!r}; os.chdir(folder + '/..')\n"
    code += f"{textwrap.dedent(OBSTACLES[reason])}\n{CALL}; infini.ops.silu(numpy.ones(2))"
    output, errors = run_python(code, "-B", "-Walways", INFINI_OPS_CACHE_DIR=folder)
    assert (output, errors.count("UserWarning")) == ("108.0", 1)
    assert reason in errors
    assert list(tmp_path.rglob("*")) == [folder]


@pytest.mark.skipif(not host_targets()[0].has("f16c"), reason="the feature to mask is x86's F16C")
def test_masked_features_decide_the_code_and_its_key(tmp_path):
    masked = """
        from llvmlite import binding
        features = {**binding.get_host_cpu_features(), "f16c": False}
        binding.get_host_cpu_features = lambda: features
    """
    variables = {"INFINI_OPS_CACHE_DIR": tmp_path, "INFINI_OPS_DEBUG": 3, "INFINI_OPS_CPU": ""}
    assert re.search("%[yz]mm", run_python(CALL, **variables)[1])
    output, errors = run_python(textwrap.dedent(masked) + CALL, **variables)
    assert (output, len(os.listdir(tmp_path))) == ("108.0", 2)
    assert re.search("compiled .* for x86-64", errors)
    assert not re.search("%[yz]mm", errors)


def test_each_version_of_llvm_has_its_own_entries(folder, monkeypatch):
    module = "define i32 @kernel() {\nret i32 0\n}"
    monkeypatch.setattr(compiler, "_addresses", {})
    before = len(os.listdir(folder))
    for version in ((20, 1, 8), (22, 1, 0), (20, 1, 8)):
        monkeypatch.setattr("llvmlite.binding.llvm_version_info", version)
        compiler.load("nothing", module, host_targets()[0])
    assert len(os.listdir(folder)) == before + 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_warned", False)
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    return tmp_path


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    folder.chmod(0o777)
    assert cache.read("key") is None
    with pytest.warns(UserWarning, match="other users can write"):
        cache.write("other", b"code")
    assert os.listdir(folder) == ["key"]


def test_an_entry_that_others_can_write_or_that_was_renamed_is_not_trusted(folder):
    (folder / "other").write_bytes((folder / "key").read_bytes())
    (folder / "key").chmod(0o666)
    assert cache.read("key") is cache.read("other") is None


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", fail)
    with pytest.warns(UserWarning, match="No space left"):
        cache.write("other", b"code")
    assert os.listdir(folder) == ["key"]
