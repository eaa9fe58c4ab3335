"""The code cache on disk."""

import errno
import os

import pytest

from infini.core import cache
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


def test_kernels_compile_in_memory_without_a_cache(tmp_path):
    (tmp_path / "file").touch()
    code = f"{CALL}; infini.ops.silu(numpy.ones(2))"
    output, errors = run_python(code, "-Walways", INFINI_OPS_CACHE_DIR=tmp_path / "file" / "cache")
    assert output == "108.0"
    assert errors.count("UserWarning") == 1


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


def test_no_home_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", "~/cache")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    with pytest.warns(UserWarning, match="no home directory"):
        cache.write("other", b"code")
    assert os.listdir(folder) == ["key"]
