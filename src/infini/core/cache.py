"""The disk cache of compiled code. A miss only costs time, so no failure here is an error.

An entry's file holds the SHA-256 of its key and code, followed by the code.
"""

import contextlib
import functools
import hashlib
import os
import stat
import warnings
from collections.abc import Iterator

from infini.core import settings

_DIGEST_BYTES = 32
_warned = False
_open = open  # Python removes `open` from the built-ins before the last finalisers run.


def key_of(*facts: object) -> str:
    """Returns the cache key for `facts`, which must be everything that the code depends on.

    The key is a hash of their `repr`, so each fact needs a `repr` that describes it completely.
    """
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    try:
        with _opened_directory() as directory:
            opener = functools.partial(os.open, dir_fd=directory)
            with _open(key, "rb", opener=opener) as file:
                entry = file.read() if _is_trusted(file.fileno()) else b""
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    partial = f"{key}.{os.urandom(6).hex()}.partial"
    try:
        with _opened_directory() as directory:
            try:
                opener = functools.partial(os.open, mode=0o644, dir_fd=directory)
                with _open(partial, "xb", opener=opener) as file:
                    file.write(_digest(key, code) + code)
                os.replace(partial, key, src_dir_fd=directory, dst_dir_fd=directory)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(partial, dir_fd=directory)
    except OSError as error:
        _warn_once(error.strerror or str(error))


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _opened_directory() -> Iterator[int]:
    """Opens the cache directory, checks that it is trusted, and yields its file descriptor.

    Entries are opened through the descriptor, so the directory cannot be swapped after the check.
    """
    path = settings.cache_directory()
    if path.parts[:1] == ("~",):
        raise OSError("there is no home directory")
    path.mkdir(mode=0o755, parents=True, exist_ok=True)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_trusted(directory):
            raise OSError("other users can write to it, and it would hold machine code")
        yield directory
    finally:
        os.close(directory)


def _warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"kernels are compiled in memory, as the cache {settings.cache_directory()} cannot be "
            f"used: {reason}. INFINI_OPS_CACHE_DIR names another folder.",
            stacklevel=2,
        )
