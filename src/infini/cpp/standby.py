"""The standby planner: a child process that plans CPU slot 0 for a libinfiniops that cannot get the
GIL. Nothing runs here. Its kernels go into a file that the parent has mapped. See `ops/standby.c`.
"""

import contextlib
import functools
import itertools
import mmap
import os
import socket
import sys

from infini import jit
from infini.backends import REGISTRY
from infini.core import platforms
from infini.core.contract import CONTRACTS, Contract
from infini.cpp import answers, requests
from infini.cpp.requests import Request
from infini.dispatch import preference
from infini.dispatch.selection import FIRST_LINKED_SLOT
from infini.jit import compiler, images, targets
from infini.runtime import _launcher, threads

_CHANNEL, _CODE = 3, 4
_CODE_BYTES = 256 << 20
_IDLE_SECONDS = 10
_NO_ANSWER = requests.reply(requests.NOT_ANSWERED, b"")


def _link(address: int, name: str, code: bytes) -> int:
    """Appends a kernel to the file that the parent has mapped, and returns its address there. Each
    kernel starts on a new page, so no page is written while it runs."""
    image, entry = images.flatten(code)
    start = jit.ceil_div(os.fstat(_CODE).st_size, mmap.PAGESIZE) * mmap.PAGESIZE
    if start + len(image) > _CODE_BYTES or os.pwrite(_CODE, image, start) < len(image):
        raise MemoryError("the standby planner has no room for another kernel")
    return address + start + entry


def asks_slot_0_first(contract: Contract, published_order: str) -> bool:
    """Whether the parent is sure to ask slot 0 first. The providers that its program has linked
    exist only in the parent, so the published order names their operators."""
    order, linked = preference.read_published(published_order, REGISTRY.known_names)
    for slot in itertools.takewhile(bool, order.of(contract)):
        # To look for a lower slot would import torch, and nearly every operator has one.
        if slot < FIRST_LINKED_SLOT or _is_among(contract, linked):
            return False
        if REGISTRY.in_slot(contract, platforms.CPU, slot):
            return False
    return True


def _is_among(contract: Contract, names: set[str]) -> bool:
    target = contract.target
    return contract.name in names or (target is not None and _is_among(target, names))


def _answer(request: Request, published_order: str) -> bytes:
    if request.build != _launcher.BUILD or request.name not in CONTRACTS:
        return _NO_ANSWER
    if request.keywords:
        is_ours = request.values[-1] == 0
    else:
        is_ours = asks_slot_0_first(CONTRACTS[request.name], published_order)
    if not is_ours:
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
    """Returns a target whose code the parent can run. That excludes AMX, which Linux grants only to
    a process that asks, and AVX-VNNI, whose vectors Valgrind has but not its instructions."""
    own = jit.current_target()
    return next(
        target._replace(checked=own.checked)
        for target in (own, *targets.host_targets())
        if target.vector_bytes <= min(vector_bytes, own.vector_bytes)
        and not target.features & {"amx-tile", "avxvnni"}
    )


def serve(code_address: int, vector_bytes: int) -> None:
    # The parent's pipes must not stay open on our account.
    os.closerange(_CODE + 1, os.sysconf("SC_OPEN_MAX"))
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    compiler.link = functools.partial(_link, code_address)
    # A parent that has yet to import `infini` has published no order, and will read the variable.
    from_variable = str(preference.in_force())
    preference.put_in_force(preference.Order())
    parent = socket.socket(fileno=_CHANNEL)
    parent.settimeout(_IDLE_SECONDS)
    with (
        contextlib.suppress(ConnectionError, TimeoutError),
        jit.using_target(parents_target(vector_bytes)),
        parent.makefile("rwb") as channel,
    ):
        while head := channel.read(8):
            rest = channel.read(int.from_bytes(head, sys.byteorder) - len(head))
            order = channel.read(int.from_bytes(channel.read(8), sys.byteorder)).decode()
            channel.write(_answer(Request(head + rest), order or from_variable))
            channel.flush()
