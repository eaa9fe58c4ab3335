"""The standby planner: a child process that plans CPU slot 0 for a libinfiniops that cannot get the
GIL. Nothing runs here. Its kernels go into a file that the parent has mapped. See `ops/standby.c`.
"""

import contextlib
import functools
import mmap
import os
import socket
import sys

from infini import jit
from infini.core.contract import CONTRACTS
from infini.cpp import answers, requests
from infini.cpp.requests import Request
from infini.jit import compiler, images, targets
from infini.runtime import _launcher, threads

_CHANNEL, _CODE = 3, 4
_CODE_BYTES = 256 << 20
_IDLE_SECONDS = 10
_NO_ANSWER = requests.reply(requests.NOT_ANSWERED, b"")


def _link(address: int, name: str, code: bytes) -> int:
    """Each kernel starts on a new page, which no processor's instruction cache has seen."""
    image, entry = images.flatten(code)
    start = jit.ceil_div(os.fstat(_CODE).st_size, mmap.PAGESIZE) * mmap.PAGESIZE
    if start + len(image) > _CODE_BYTES or os.pwrite(_CODE, image, start) < len(image):
        raise MemoryError("the standby planner has no room for another kernel")
    return address + start + entry


def _answer(request: Request) -> bytes:
    """Other slots, and the providers that a program has linked, exist only in the parent."""
    names_other_slot = request.keywords and request.values[-1] != 0
    if request.build != _launcher.BUILD or request.name not in CONTRACTS or names_other_slot:
        return _NO_ANSWER
    threads.set_num_threads(request.threads or None)
    try:
        plan = _launcher.take_plan(answers.plan(request)[1])
    except (ValueError, TypeError, IndexError) as refusal:
        return requests.failure(request.name, refusal)
    except (NotImplementedError, MemoryError, OSError):
        return _NO_ANSWER
    count = threads.get_num_threads().to_bytes(8, sys.byteorder)
    return requests.reply(0, count + plan) if plan else _NO_ANSWER


def parents_target(vector_bytes: int) -> targets.Target:
    """Linux grants AMX to a process, and the parent may not have asked for it."""
    own = jit.current_target()
    return next(
        target._replace(checked=own.checked)
        for target in (own, *targets.host_targets())
        if target.vector_bytes <= vector_bytes and not target.has("amx-tile")
    )


def serve(code_address: int, vector_bytes: int) -> None:
    # The parent's pipes must not stay open on our account.
    os.closerange(_CODE + 1, os.sysconf("SC_OPEN_MAX"))
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    compiler.link = functools.partial(_link, code_address)
    parent = socket.socket(fileno=_CHANNEL)
    parent.settimeout(_IDLE_SECONDS)
    with (
        contextlib.suppress(ConnectionError, TimeoutError),
        jit.using_target(parents_target(vector_bytes)),
        parent.makefile("rwb") as channel,
    ):
        while head := channel.read(8):
            rest = channel.read(int.from_bytes(head, sys.byteorder) - len(head))
            channel.write(_answer(Request(head + rest)))
            channel.flush()
