"""Makes millions of calls, good and bad, and fails if memory or references grow.

It measures after a warm-up and again at the end. A leak of one object in any one kind of call
exceeds the allowance, which does not grow with the number of calls.
"""

import argparse
import gc
import itertools
import os
import resource
import sys
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from infini import ops, profile, record, run_calls

ALLOWED = {
    "resident KiB": 4096,
    "allocated blocks": 150,
    "references to arguments": 0,
    "references to constants": 150,
    "open files": 0,
    "memory mappings": 20,
}
FEWEST_CALLS = 300
"""Of each kind."""


class Kind(NamedTuple):
    name: str
    weight: float
    """Its share of the calls. Slow kinds have small ones."""
    call: Callable[[], object]


def failing(error: type[Exception], function: Callable[..., Any], *arguments: Any) -> Any:
    def call() -> None:
        try:
            function(*arguments)
        except error:
            return
        raise AssertionError(f"{function} did not raise {error.__name__}")

    return call


def on_a_new_thread(function: Callable[[], object]) -> None:
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def kinds_for(library: str, wrap: Callable[[Any], Any], watched: list[object]) -> list[Kind]:
    def ones(*shape: int) -> Any:
        watched.append(wrap(np.ones(shape, np.float32)))
        return watched[-1]

    x, out, weight, square, large = ones(4, 8), ones(4, 8), ones(8), ones(8, 8), ones(128, 512)
    pool, corner, joined = ones(1000, 1000), ones(2, 2), ones(160, 8)
    ids, bad_ids, eps = wrap(np.arange(4)), wrap(np.arange(4) + 5), 1e-6
    many, scalar, zeros = [x] * 40, np.float32(2), x * 0
    producer = types.SimpleNamespace(__dlpack__=x.__dlpack__)
    watched += [ids, bad_ids, eps, many, scalar, zeros, producer]
    steps = itertools.count()
    queued = [(ops.add, x, x, out), (ops.relu, producer, out), (ops.silu, x), (ops.relu, x, out)]
    faulty = [queued[0], (ops.embedding, bad_ids, square, out), queued[0]]

    def evicting() -> None:
        rows, columns = divmod(next(steps) % 999**2, 999)
        ops.relu(pool[:: rows + 1, :: columns + 1][:2, :2], corner)

    def recorded(calls: list[tuple[Any, ...]]) -> Any:
        with record() as step:
            run_calls(calls)
        return step

    def profiled() -> None:
        with profile():
            run_calls(queued)

    kinds = [
        Kind("into an output", 1000, lambda: ops.add(x, x, out)),
        Kind("with keywords", 500, lambda: ops.rms_norm(x, weight, eps=eps, out=out)),
        Kind("in place", 500, lambda: ops.relu(out, out)),
        Kind("with indices", 300, lambda: ops.embedding(ids, square, out)),
        Kind("returning", 500, lambda: ops.silu(x)),
        Kind("a product, returning", 200, lambda: ops.linear(x, square)),
        Kind("an output over an input", 100, lambda: ops.linear(zeros, square, None, zeros)),
        Kind("forty tensors", 30, lambda: ops.cat(many, 0, joined)),
        Kind("on several threads", 10, lambda: ops.silu(large, large)),
        Kind("a NumPy scalar", 20, lambda: ops.add(x, x, scalar, out)),
        Kind("a DLPack producer", 20, lambda: ops.relu(producer, out)),
        Kind("slot 8", 20, lambda: ops.add(x, x, implementation_index=8)),
        Kind("a new geometry, evicting plans", 40, evicting),
        Kind("a new instance", 3, lambda: ops.Add(x, x, out)(x, x, out)),
        Kind("after clear_cache", 5, lambda: (ops.Mul.clear_cache(), ops.mul(x, x))),
        Kind("from a new thread", 1, lambda: on_a_new_thread(lambda: ops.silu(large, large))),
        Kind("in run_calls", 40, lambda: run_calls(queued)),
        Kind("recording", 10, lambda: recorded(queued).replay()),
        Kind("replaying", 40, recorded([*queued, (ops.sigmoid, large, large)]).replay),
        Kind("profiled", 10, profiled),
        Kind("failing: in a replay", 20, failing(IndexError, recorded(faulty).replay)),
        Kind("failing: in run_calls", 20, failing(IndexError, run_calls, faulty)),
        Kind("failing: a shape", 60, failing(ValueError, ops.add, x, x, square)),
        Kind("failing: a type", 30, failing(TypeError, ops.add, x, "text", many)),
        Kind("failing: an index", 30, failing(IndexError, ops.embedding, bad_ids, square)),
    ]
    return [kind._replace(name=f"{library}, {kind.name}") for kind in kinds]


def all_kinds(watched: list[object]) -> list[Kind]:
    leaf, sparse = torch.ones(4, requires_grad=True), torch.ones(4).to_sparse()
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    watched += [leaf, sparse, freed]
    return [
        *kinds_for("NumPy", lambda array: array, watched),
        *kinds_for("torch", torch.from_numpy, watched),
        Kind("torch, for autograd", 3, lambda: ops.silu(leaf)),
        Kind("torch, failing: a sparse tensor", 10, failing(TypeError, ops.relu, sparse)),
        Kind("torch, failing: a freed storage", 10, failing(ValueError, ops.relu, freed)),
    ]


def run(kinds: list[Kind], calls: int, fewest: int) -> int:
    """Takes the kinds in turn, many times over. Returns the number of calls made."""
    rounds = max(10, calls // 100_000)
    share = calls / sum(kind.weight for kind in kinds)
    counts = [int(max(fewest, share * kind.weight) / rounds) + 1 for kind in kinds]
    for _ in range(rounds):
        for kind, count in zip(kinds, counts, strict=True):
            for _ in range(count):
                kind.call()
    return rounds * sum(counts)


def measure(watched: list[object]) -> dict[str, int]:
    ops.Relu.clear_cache()  # How full it is depends on when it last overflowed.
    sys._clear_type_cache()
    gc.collect()
    constants = (None, True, False, (), torch.Tensor, np.dtype(np.float32), ops.add, ops.silu)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident KiB": pages * resource.getpagesize() >> 10,
        "allocated blocks": sys.getallocatedblocks(),
        "references to arguments": sum(map(sys.getrefcount, watched)),
        "references to constants": sum(map(sys.getrefcount, constants)),
        "open files": len(os.listdir("/proc/self/fd")),
        "memory mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


def soak(kinds: list[Kind], watched: list[object], calls: int) -> list[str]:
    """Prints a report, and returns the measures that grew too much."""
    run(kinds, calls // 20, FEWEST_CALLS // 3)
    before, started = measure(watched), time.perf_counter()
    made = run(kinds, calls, FEWEST_CALLS)
    seconds, after = time.perf_counter() - started, measure(watched)

    print(f"{made:,} calls of {len(kinds)} kinds in {seconds:.0f} s")
    print(f"{'':24}{'before':>12}{'after':>12}{'growth':>9}{'allowed':>9}")
    grown = []
    for name, allowed in ALLOWED.items():
        growth = after[name] - before[name]
        print(f"{name:24}{before[name]:12}{after[name]:12}{growth:9}{allowed:9}")
        if growth > allowed or (name.startswith("references") and -growth > allowed):
            grown.append(name)
    return grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000, help="default: %(default)s")
    parser.add_argument("--only", default="", help="only the kinds with this text in their names")
    options = parser.parse_args()
    watched: list[object] = []
    kinds = [kind for kind in all_kinds(watched) if options.only in kind.name]
    if not kinds:
        parser.error(f"no kind of call has {options.only!r} in its name")
    if grown := soak(kinds, watched, options.calls):
        sys.exit(f"leaked: {', '.join(grown)}")


if __name__ == "__main__":
    main()
