"""The GGUF container: keys, and where each tensor lies in a file or its shards. None is trusted."""

import contextlib
import itertools
import math
import mmap
import os
import re
import stat
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infini.formats.table import BY_GGUF_TYPE
from infini.loaders.files import ModelError

MAX_HEADER_MIB = 64
MAX_STRINGS = 1 << 21
"""The limit for all arrays together. Gemma's tokens and merges are 0.8 million, in 15 MiB."""
MAX_ENTRIES = 1 << 16
"""The most keys that a file may have, and the most tensors."""

_MAX_RANK = 4
_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.DOTALL | re.IGNORECASE)
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    """The sizes, outermost axis first as in NumPy. The file lists them in reverse."""
    format: str
    path: str
    offset: int
    size: int
    """The size of the tensor's data, in bytes."""


class GgufFile:
    """A file, or all the shards of a split one, of which `path` may be any."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        shards = _shards(_Shard(os.fspath(path)))
        first = next(shards)
        self.source = first.path
        self.metadata = first.metadata
        self.tensors = first.tensors
        for shard in shards:
            for name in sorted(shard.tensors.keys() & self.tensors.keys()):
                raise _error(shard.path, name, f"is also in {self.tensors[name].path}")
            self.tensors.update(shard.tensors)
        if (total := first.integer("split.tensors.count", len(self.tensors))) != len(self.tensors):
            problem = f"is {total}, but the shards have {len(self.tensors)} tensors"
            raise self.error("split.tensors.count", problem)

    def error(self, subject: str, problem: object) -> ModelError:
        """`subject` is a key, or a tensor, whose shard is then named."""
        tensor = self.tensors.get(subject)
        return _error(tensor.path if tensor else self.source, subject, problem)

    @contextlib.contextmanager
    def mapped(self, name: str, rows: range | None = None) -> Iterator[NDArray[np.uint8]]:
        """The bytes of a tensor's rows, or of a run of them, read-only. They count as resident
        until the block ends."""
        tensor = self.tensors[name]
        count = math.prod(tensor.shape[:-1])
        rows, width = rows or range(count), tensor.size // count
        offset = tensor.offset + rows.start * width
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            with _opened(tensor.path) as (descriptor, _):
                flags, start = mmap.MAP_SHARED | mmap.MAP_POPULATE, offset - lead
                pages = mmap.mmap(
                    descriptor, lead + len(rows) * width, flags, mmap.PROT_READ, offset=start
                )
        except ValueError:
            raise self.error(name, "the file has shrunk since it was opened") from None
        try:
            yield np.frombuffer(pages, np.uint8, offset=lead).reshape(-1, width)
        finally:
            # Views may outlive the block, so the last of them unmaps the pages.
            pages.madvise(mmap.MADV_DONTNEED)


def shard_names(name: str) -> Iterator[str]:
    """The names of all the files that belong with this one, itself included, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return iter([name])
    stem, _, count, suffix = match.groups()
    return (f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1))


def _shards(named: "_Shard") -> Iterator["_Shard"]:
    count = named.integer("split.count", 1)
    if count in (0, 1):  # A file that was merged again has 0.
        yield named
        return
    paths = list(shard_names(named.path))
    if len(paths) != count:
        problem = f"is {count}, so the file needs a name like NAME-00001-of-{count:05}.gguf"
        raise _error(named.path, "split.count", problem)
    for number, path in enumerate(paths):
        if not os.path.exists(path):
            raise ModelError(f"{path}: shard {number + 1} of {count} is missing")
        shard = named if path == named.path else _Shard(path)
        total = named.integer("split.tensors.count")
        for key, due in (("no", number), ("count", count), ("tensors.count", total)):
            if (found := shard.integer(f"split.{key}")) != due:
                raise _error(path, f"split.{key}", f"needs to be {due}, got {found}")
        yield shard


def _error(path: str, subject: str, problem: object) -> ModelError:
    return ModelError(f"{path}: {subject:.200}: {problem}")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, int]]:
    """The descriptor and the size of a regular file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for a writer.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"{path}: is not a regular file")
            yield descriptor, status.st_size
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ModelError(f"{path}: cannot be read: {error.strerror}") from None


class _Shard:
    """The header of one file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self._subject, self._position, self._strings_left = "header", 0, MAX_STRINGS
        with _opened(path) as (descriptor, self._size):
            self._check_magic(os.pread(descriptor, 64, 0))
            length = min(self._size, MAX_HEADER_MIB << 20)
            with mmap.mmap(descriptor, length, prot=mmap.PROT_READ) as self._data:
                self._read_header()
        self._place_tensors()

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.metadata.get(key, default)
        if type(value) is not int:
            raise _error(self.path, key, "is missing" if value is None else "needs an integer")
        return value

    def _error(self, problem: str) -> ModelError:
        return _error(self.path, self._subject, problem)

    def _check_magic(self, start: bytes) -> None:
        if start.startswith(b"GGUF"):
            return
        if not start:
            problem = "is empty"
        elif start.startswith(b"version https://git-lfs"):
            problem = "is a Git LFS pointer; `git lfs pull` fetches the file itself"
        elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
            problem = "is a web page, not a GGUF file"
        else:
            problem = f"is not a GGUF file: it starts with {start[:4]!r}"
        raise ModelError(f"{self.path}: {problem}")

    def _read_header(self) -> None:
        self._skip(4)
        version = self._number("I")
        if version and not version & 0xFFFF:
            raise self._error("the file is big-endian, and needs to be little-endian")
        if version not in (2, 3):
            raise self._error(f"needs GGUF version 2 or 3, got {version}")
        tensors, keys = self._count("tensors"), self._count("keys")
        for index in range(keys):
            key = self._name(f"key {index + 1} of {keys}", self.metadata)
            self.metadata[key] = self._value()
        for index in range(tensors):
            name = self._name(f"tensor {index + 1} of {tensors}", self.tensors)
            self.tensors[name] = self._tensor()

    def _require(self, size: int) -> None:
        end = self._position + size
        if end > self._size:
            raise self._error(self._truncated(end))
        if end > len(self._data):
            raise self._error(f"the header is larger than the limit of {MAX_HEADER_MIB} MiB")

    def _truncated(self, end: int) -> str:
        return f"needs {end:,} bytes, but the file has {self._size:,}; it is truncated or damaged"

    def _skip(self, size: int) -> int:
        """Returns where the bytes start."""
        self._require(size)
        self._position += size
        return self._position - size

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._skip(struct.calcsize(code)))[0]

    def _count(self, things: str) -> int:
        count: int = self._number("Q")
        if count > MAX_ENTRIES:
            raise self._error(f"counts {count:,} {things}, over the limit of {MAX_ENTRIES:,}")
        return count

    def _string(self) -> str:
        start = self._skip(self._number("Q"))
        return self._data[start : self._position].decode(errors="replace")

    def _name(self, place: str, taken: dict[str, Any]) -> str:
        self._subject = place
        self._subject = name = self._string()
        if name in taken:
            raise self._error("appears twice")
        return name

    def _value(self) -> Any:
        kind = self._number("I")
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._number("Q")
        if kind == _ARRAY:
            raise self._error("is an array of arrays, which is not supported")
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(self._code(kind))
        start = self._skip(count * dtype.itemsize)
        return np.frombuffer(self._data[start : self._position], dtype)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._error(f"has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _strings(self, count: int) -> list[str]:
        """Reads many strings at a third of `_string`'s cost, which matters for vocabularies."""
        self._require(8 * count)
        self._strings_left -= count
        if self._strings_left < 0:
            raise self._error(f"the header has more than the limit of {MAX_STRINGS:,} strings")
        data, end, length_at = self._data, self._position, struct.Struct("<Q").unpack_from
        strings, limit = [], len(data)
        for _ in range(count):
            end = start = end + 8
            if start > limit or (end := start + length_at(data, start - 8)[0]) > limit:
                break
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._skip(end - self._position)
        return strings

    def _tensor(self) -> TensorInfo:
        rank = self._number("I")
        if not 1 <= rank <= _MAX_RANK:
            raise self._error(f"needs 1 to {_MAX_RANK} dimensions, got {rank}")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        kind, offset = self._number("I"), self._number("Q")
        if kind in _OTHER_TYPES:
            known = ", ".join(format.name.upper() for format in BY_GGUF_TYPE.values())
            raise self._error(f"has the type {_OTHER_TYPES[kind]}, and needs one of {known}")
        if kind not in BY_GGUF_TYPE:
            raise self._error(f"has the unknown type {kind}")
        format = BY_GGUF_TYPE[kind]
        if 0 in shape:
            raise self._error(f"has the empty shape {shape}")
        if shape[-1] % format.block:
            blocks = f"{format.name.upper()}'s blocks of {format.block}"
            raise self._error(f"has a width of {shape[-1]}, which does not fit {blocks}")
        size = math.prod(shape) // format.block * format.block_bytes
        return TensorInfo(shape, format.name, self.path, offset, size)

    def _place_tensors(self) -> None:
        """Counts offsets from the start of the file. No two tensors may share a byte."""
        alignment = self.integer("general.alignment", 32)
        if alignment < 1 or alignment.bit_count() != 1:
            raise _error(self.path, "general.alignment", f"needs a power of two, got {alignment}")
        start = self._position + -self._position % alignment
        in_order = sorted(self.tensors.items(), key=lambda item: item[1].offset)
        for name, tensor in in_order:
            if (end := start + tensor.offset + tensor.size) > self._size:
                raise _error(self.path, name, self._truncated(end))
            if tensor.offset % alignment:
                problem = f"has the offset {tensor.offset}, which is no multiple of {alignment}"
                raise _error(self.path, name, problem)
            self.tensors[name] = tensor._replace(offset=start + tensor.offset)
        for (before, lower), (name, upper) in itertools.pairwise(in_order):
            if upper.offset < lower.offset + lower.size:
                raise _error(self.path, name, f"overlaps {before}")
