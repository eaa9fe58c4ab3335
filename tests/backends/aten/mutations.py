"""Calls the derived operators with spoilt arguments, to find kernels that crash on them.

    python -m tests.backends.aten.mutations [--mixed COUNT] [OPERATOR...]

prints each call that kills its process, hangs, or raises something that it should not. Run it on
a new release of torch, and add to `guards` until only calls that ask for long work are left, such
as a polynomial of degree 10^7.
"""

import argparse
import ast
import ctypes
import math
import mmap
import os
import random
import re
import resource
import signal
import warnings

import torch

from infini import ops
from tests.backends.aten import samples

FAR = 10**7
INTS = (0, -1, 2, -3, 9, -FAR, FAR, 2**30 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0, -1, 1e-30, 7.5, FAR, -1e30, 1e30, math.inf, math.nan, -(2**63))
DTYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float64),
    *(torch.complex32, torch.complex64),
)
RESHAPES = {
    "no axes": lambda shape: (),
    "one element": lambda shape: (1,) * len(shape),
    "one empty axis": lambda shape: (0,),
    "an axis less": lambda shape: shape[1:],
    "an axis more": lambda shape: (2, *shape),
    "64 axes": lambda shape: (1,) * (64 - len(shape)) + shape,
}
_LIBC = ctypes.CDLL(None)


def _reshaped(tensor, shape):
    count = math.prod(shape)
    values = tensor.flatten() if tensor.numel() else tensor.new_zeros(1)
    return values.repeat(count // len(values) + 1)[:count].view(shape)


def _tensor_changes(tensor):
    for label, reshape in RESHAPES.items():
        yield label, lambda t, reshape=reshape: _reshaped(t, reshape(t.shape))
    for axis in range(tensor.dim()):
        for size in (0, 1, 37):
            yield (
                f"{size} along axis {axis}",
                lambda t, a=axis, n=size: _reshaped(t, (*t.shape[:a], n, *t.shape[a + 1 :])),
            )
    for dtype in DTYPES:
        yield str(dtype), lambda t, dtype=dtype: t.to(dtype)
    is_whole = tensor.dtype in (torch.int32, torch.int64)
    lowest = torch.iinfo(tensor.dtype).min if is_whole else math.nan
    for value in (0, -1, -FAR, FAR, lowest) if is_whole else (0, -1, 1e30, math.inf, lowest):
        yield f"all {value}", lambda t, value=value: torch.full(t.shape, value).to(t.dtype)
    yield "shuffled", lambda t: t.flatten().roll(1).view(t.shape)
    yield "stride 0", lambda t: _reshaped(t, ()).expand(t.shape)


def _changes(kind, value):
    """Pairs of a label and a function from a value to a spoilt one."""
    if isinstance(value, torch.Tensor):
        yield from _tensor_changes(value)
    elif kind in ("[T]", "[T?]"):
        yield from (("none", lambda v: []), ("one", lambda v: v[:1]), ("six", lambda v: v * 3))
        for label, change in _tensor_changes(value[-1]):
            yield f"last {label}", lambda v, change=change: [*v[:-1], *map(change, v[-1:])]
    elif kind in ("[int]", "[float]"):
        yield from (("[]", lambda v: []), ("shorter", lambda v: (v or [1])[1:]))
        yield from (("doubled", lambda v: (v or [1]) * 2), ("first only", lambda v: (v or [1])[:1]))
        for n in INTS if kind == "[int]" else FLOATS:
            yield f"first {n}", lambda v, n=n: [n, *(v or [])[1:]]
            yield f"last {n}", lambda v, n=n: [*(v or [])[:-1], n]
            yield f"all {n}", lambda v, n=n: [n] * len(v or [1, 1])
    else:
        others = {"int": INTS, "float": FLOATS, "bool": [not value], "str": [""], "dtype": DTYPES}
        for other in others.get(kind, ()):
            yield repr(other), lambda v, other=other: other


def mutations_of(signature, arguments, also_outputs=False):
    """Each is the names that it changes, a label, and the function."""
    tensors = {key: v for key, v in arguments.items() if isinstance(v, torch.Tensor)}
    for name, kind, is_optional, _ in signature:
        if is_optional:
            yield [name], "None", lambda v: None
        for label, change in _changes(kind, arguments[name]):
            is_dtype = label.startswith("torch.")
            if kind != "out" or is_dtype or also_outputs:
                yield [name], label, change
            # Kernels get further with tensors that are spoilt alike.
            if name in tensors and not label.startswith("all"):
                trait = (lambda t: t.dtype) if is_dtype else (lambda t: t.dim())
                alike = [key for key, t in tensors.items() if trait(t) == trait(tensors[name])]
                if alike[0] == name and alike[1:]:
                    yield alike, label, change


def spoilt_calls(name, mixed=0):
    """Each is a signature, valid arguments, and what to do to them. `mixed` more for each
    overload apply several mutations."""
    choose = random.Random(name)
    for signature, arguments, _ in samples.overloads(name):
        mutations = list(mutations_of(signature, arguments))
        mixtures = [choose.choices(mutations, k=choose.randint(2, 3)) for _ in range(mixed)]
        for applied in (*([mutation] for mutation in mutations), *mixtures):
            yield signature, arguments, applied


def _fenced(value):
    """A copy that ends where a protected page begins."""
    if isinstance(value, list):
        return list(map(_fenced, value))
    if not isinstance(value, torch.Tensor) or not value.numel():
        return value
    is_expanded = not any(value.stride()) and value.dim()
    source = value.flatten()[:1] if is_expanded else value
    size = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 64 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    copy = torch.frombuffer(memory, dtype=torch.uint8)[size - source.nbytes : size]
    end = ctypes.c_void_p(copy.data_ptr() + source.nbytes)
    assert _LIBC.mprotect(end, ctypes.c_size_t(64 * mmap.PAGESIZE), 0) == 0
    return copy.view(value.dtype).view(source.shape).copy_(source).expand(value.shape)


def attempt(name, signature, arguments, applied):
    """Whether the call is accepted. Where it asks for another shape of output, it gets that."""
    arguments = dict(arguments)
    for keys, _, change in applied:
        for key in keys:
            try:
                arguments[key] = change(arguments[key])
            except (AttributeError, RuntimeError, TypeError):  # Two mutations exclude each other.
                return False
    arguments = {key: _fenced(value) for key, value in arguments.items()}
    outputs = [parameter.name for parameter in signature if parameter.type == "out"]
    for _ in range(len(outputs) + 1):
        try:
            for _ in range(2):  # The second call of a plan may take another path.
                getattr(ops, name)(*arguments.values())
            return True
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if not str(error).startswith(f"{name}: "):
                raise
            wanted = re.search(r"`(\w+)` needs shape (\([\d, ]*\))", str(error))
            shape = ast.literal_eval(wanted[2]) if wanted else ()
            if not wanted or wanted[1] not in outputs or math.prod(n or 1 for n in shape) > 10**5:
                break
            arguments[wanted[1]] = _fenced(arguments[wanted[1]].new_zeros(shape))
    return False


def _report(name, call, outcome):
    changes = "; ".join(f"{' and '.join(keys)}: {label}" for keys, label, _ in call[2])
    print(f"{name}/{len(call[0])} {changes} -> {outcome}", flush=True)


def _survey(name, mixed):
    """Makes the calls in a child, and goes on in a new one when that dies."""
    calls = list(spoilt_calls(name, mixed))
    progress = memoryview(mmap.mmap(-1, 8)).cast("q")
    while progress[0] < len(calls):
        if not (child := os.fork()):
            for number in range(progress[0], len(calls)):
                progress[0] = number
                signal.setitimer(signal.ITIMER_PROF, 2)
                try:
                    attempt(name, *calls[number])
                except Exception as error:
                    _report(name, calls[number], repr(error)[:120])
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            is_slow = status == -signal.SIGPROF
            _report(name, calls[progress[0]], "slow" if is_slow else f"exit status {status}")
        progress[0] += 1


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("operators", nargs="*", default=samples.RUNNABLE)
    parser.add_argument("--mixed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * mmap.PAGESIZE + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in options.operators:
        _survey(name, options.mixed)


if __name__ == "__main__":
    main()
