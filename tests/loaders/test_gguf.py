import os
import re
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from infini.formats.table import BY_GGUF_TYPE
from infini.loaders.files import ModelError
from infini.loaders.gguf import GgufFile
from tests.support.gguf_files import write_gguf

TENSORS = {name: np.full((2, 32), index, np.float32) for index, name in enumerate("abcde")}


def refusal(path):
    with pytest.raises(ModelError) as caught:
        GgufFile(path)
    return str(caught.value)


def test_keys_are_read_as_plain_values(tmp_path):
    names = [np.dtype(code).name for code in "BbHhIiQqfd?"]
    arrays = {name: np.array([-3, 0, 100]).astype(name) for name in names}
    scalars = {f"one {name}": array[0] for name, array in arrays.items()}
    texts = {"text": "caf\xe9\0", "texts": ["", "\N{LLAMA}", " "]}
    (path,) = write_gguf(tmp_path / "m.gguf", arrays | scalars | texts)
    metadata = GgufFile(path).metadata
    for name, array in arrays.items():
        np.testing.assert_array_equal(metadata.pop(name), array, strict=True)
    plain = {key: value.item() for key, value in scalars.items()}
    assert repr(metadata) == repr({"general.architecture": "llama"} | plain | texts)


@pytest.mark.parametrize("alignment", [8, 32, 8192])
def test_tensors_of_every_format_are_mapped_as_rows(alignment, tmp_path):
    random, tensors = np.random.default_rng(0), {}
    for kind in map(gguf.GGMLQuantizationType, BY_GGUF_TYPE):
        block, size = gguf.GGML_QUANT_SIZES[kind]
        rows = random.integers(0, 256, (3, 5, 512 // block * size), np.uint8)
        tensors[kind.name] = kind.name.lower(), rows
    file = GgufFile(*write_gguf(tmp_path / "m.gguf", {"general.alignment": alignment}, tensors))
    assert list(file.tensors) == list(tensors)
    for name, (format, expected) in tensors.items():
        assert (file.tensors[name].shape, file.tensors[name].format) == ((3, 5, 512), format)
        with file.mapped(name) as rows:
            assert not rows.flags.writeable
            np.testing.assert_array_equal(rows, expected.reshape(15, -1), strict=True)


def resident_kib(path):
    areas = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)"
    return sum(map(int, re.findall(areas, Path("/proc/self/smaps").read_text())))


def test_pages_are_released_although_a_view_lives_on(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf", tensors={"a": np.ones(1 << 20, np.float32)})
    with GgufFile(path).mapped("a") as rows:
        assert rows.view(np.float32).all()
        assert resident_kib(path) >= 4096
    assert resident_kib(path) == 0
    assert rows.view(np.float32).all()


def test_a_file_that_shrinks_later_is_refused(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf", tensors=TENSORS)
    file = GgufFile(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ModelError, match=r"m.gguf: e: the file has shrunk"), file.mapped("e"):
        pass


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_them_all(small_first_shard, tmp_path):
    options = {"shard_tensors": 2, "small_first_shard": small_first_shard}
    paths = write_gguf(tmp_path / "m.gguf", {"key": 7}, TENSORS, **options)
    assert len(paths) == 3 + small_first_shard
    for path in paths:
        file = GgufFile(path)
        assert (file.metadata["key"], list(file.tensors)) == (7, list(TENSORS))
        with file.mapped("e") as rows:
            np.testing.assert_array_equal(rows.view(np.float32), TENSORS["e"])
        assert str(file.error("e", "is odd")) == f"{paths[-1]}: e: is odd"
        assert str(file.error("key", "is odd")) == f"{paths[0]}: key: is odd"


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def replace(old, new, *shards):
    def damage(paths):
        for index in shards:
            paths[index].write_bytes(paths[index].read_bytes().replace(old, new))

    return damage


TOTAL = b"split.tensors.count\5\0\0\0"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda paths: paths[2].unlink(), "3-of-00003.gguf: shard 3 of 3 is missing"),
        (lambda paths: paths[0].unlink(), "1-of-00003.gguf: shard 1 of 3 is missing"),
        (lambda paths: os.truncate(paths[2], 300), "3-of-00003.gguf: e: needs .* has 300"),
        (
            lambda paths: paths[2].write_bytes(paths[1].read_bytes()),
            "3-of-00003.gguf: split.no: needs to be 2, got 1",
        ),
        (replace(string("e"), string("a"), 2), "3-of-00003.gguf: a: is also in .*1-of-00003"),
        (replace(b"split.no", b"split.xx", 0), "1-of-00003.gguf: split.no: is missing"),
        (replace(b"t.count\2\0\0\0\3", b"t.count\2\0\0\0\4", 2), "count: needs to be 3, got 4"),
        (replace(b"t.count\2\0\0\0\3", b"t.count\2\0\0\0\4", 1), "like NAME-00001-of-00004.gguf"),
        (replace(TOTAL + b"\5", TOTAL + b"\6", 2), "3.gguf: split.tensors.count: needs to be 5"),
        (replace(TOTAL + b"\5", TOTAL + b"\6", 0, 1, 2), "is 6, but the shards have 5 tensors"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(damage, message, tmp_path):
    paths = write_gguf(tmp_path / "m.gguf", tensors=TENSORS, shard_tensors=2)
    damage(paths)
    assert re.search(message, refusal(paths[1]))


def header(keys=(), tensors=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"".join((b"GGUF", struct.pack("<IQQ", version, *counts), *keys, *tensors))


def key(layout, *numbers, name="k"):
    return string(name) + struct.pack(f"<{layout}", *numbers)


def tensor(*sizes, kind=0, offset=0, name="t"):
    return key(f"I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset, name=name)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "is a web page"),
        (b"\x1b[2J", r"is not a GGUF file: it starts with b'\\x1b\[2J'"),
        (header(version=1), "header: needs GGUF version 2 or 3, got 1"),
        (header(version=3 << 24), "header: the file is big-endian"),
        (header(counts=(2**63, 0)), "header: counts .* tensors, over the limit of 65,536"),
        (header(counts=(0, 65537)), "header: counts 65,537 keys, over the limit"),
        (header([struct.pack("<Q", 2**64 - 1)]), "key 1 of 1: needs .* truncated or damaged"),
        (header([key("IB", 0, 0)] * 2), "k: appears twice"),
        (header([key("I", 13)]), "k: has a value of the unknown type 13"),
        (header([key("I", 13, name="\x1b" * 5000)]), r"\?{200}: has a value of the unknown type"),
        (header([key("IIQ", 9, 13, 0)]), "k: has a value of the unknown type 13"),
        (header([key("IIQ", 9, 9, 1)]), "k: is an array of arrays"),
        (header([key("IIQ", 9, 6, 2**62)]), "k: needs .* bytes, but the file has 1,073,741,824"),
        (header([key("IIQ", 9, 8, 2**62)]), "k: needs .* bytes, but"),
        (header([key("IIQQ", 9, 8, 2, 2**64 - 1)]), "k: needs .* bytes, but"),
        (header([key("IIQ", 9, 0, 2**29)]), "k: the header is larger than the limit of 64 MiB"),
        (header([key("IIQQ", 9, 8, 1, 2**29)]), "k: the header is larger than the limit"),
        (header([key("IIQ", 9, 8, 2**22)]), "k: .* the limit of 2,097,152 strings"),
        (header([key("II", 4, 0, name="general.alignment")]), ".*: needs a power of two, got 0"),
        (header([key("II", 4, 24, name="general.alignment")]), ".*: needs a power of two"),
        (header([key("If", 6, 32, name="general.alignment")]), ".*: needs an integer"),
        (header([], [tensor(1, 1, 1, 1, 1)]), "t: needs 1 to 4 dimensions, got 5"),
        (header([], [tensor(256, kind=16)]), "t: has the type IQ2_XXS, and needs one of .*Q4_K"),
        (header([], [tensor(256, kind=999)]), "t: has the unknown type 999"),
        (header([], [tensor(576, 256, kind=12)]), "t: has a width of 576, .* Q4_K's blocks of 256"),
        (header([], [tensor(2**63, 0)]), "t: has the empty shape"),
        (header([], [tensor(2**32, 2**32)]), "t: needs .* bytes, but"),
        (header([], [tensor(8, offset=2**64 - 32)]), "t: needs .* bytes, but"),
        (header([], [tensor(8, offset=4)]), "t: has the offset 4, which is no multiple of 32"),
        (header([], [tensor(8), tensor(8, offset=32)]), "t: appears twice"),
        (header([], [tensor(8, offset=32, name="u"), tensor(9)]), "u: overlaps t"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_gets_one_line_and_no_large_allocation(start, message, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(start)
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        assert re.match(f"{re.escape(str(path))}: {message}", refusal(path))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_ends_anywhere_early_is_refused(tmp_path):
    metadata = {"texts": ["a", "bc"], "numbers": np.arange(3)}
    (path,) = write_gguf(tmp_path / "m.gguf", metadata, {"a": np.ones(8, np.float32)})
    for size in reversed(range(4, path.stat().st_size)):
        os.truncate(path, size)
        assert refusal(path).endswith(f"the file has {size}; it is truncated or damaged")


def test_each_type_that_we_lack_is_named(tmp_path):
    for kind in set(gguf.GGMLQuantizationType) - set(BY_GGUF_TYPE):
        (path := tmp_path / "m.gguf").write_bytes(header([], [tensor(256, kind=kind)]))
        assert f"has the type {kind.name}," in refusal(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "is not a regular file"),
        (os.mkdir, "is not a regular file"),
        (Path.touch, "is empty"),
        (lambda path: path.symlink_to(path), "cannot be read: Too many levels of symbolic links"),
    ],
)
def test_what_is_no_file_is_refused(make, message, tmp_path):
    make(path := tmp_path / "m.gguf")
    assert refusal(path) == f"{path}: {message}"
