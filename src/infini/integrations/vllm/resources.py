"""How the workers on one machine share its cores and its memory. This needs no vLLM."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

GIB = 1 << 30
_LARGEST_DEFAULT_CACHE = 4 * GIB
_T = TypeVar("_T")


class Cpu(NamedTuple):
    """A hardware thread."""

    node: int
    core: int
    number: int


class Share(NamedTuple):
    cpus: list[int]
    threads: int


def share_of(
    worker: int, workers: int, cpus: Sequence[Cpu], binding: str = "auto", limit: int = 1 << 20
) -> Share:
    """Returns a worker's CPUs and its count of threads. `cpus` are those allowed, `binding` is
    `VLLM_CPU_OMP_THREADS_BIND`, and `limit` is the most threads that the workers may have together,
    as under a container's quota."""
    if binding not in ("auto", "nobind"):
        numbers = _listed(binding, workers, {cpu.number for cpu in cpus})[worker]
        return Share(numbers, len(numbers))
    nodes = [list(node) for _, node in itertools.groupby(sorted(cpus), lambda cpu: cpu.node)]
    if binding == "nobind":
        nodes = [[cpu for node in nodes for cpu in node]]
    # A worker has whole nodes or a part of one, since another node's memory is slower.
    own = _part(nodes, worker, workers)
    neighbours = [other for other in range(workers) if _part(nodes, other, workers) == own]
    by_core = itertools.groupby(itertools.chain(*own), lambda cpu: (cpu.node, cpu.core))
    cores = _part([list(core) for _, core in by_core], neighbours.index(worker), len(neighbours))
    chosen = cpus if binding == "nobind" else itertools.chain(*cores)
    return Share(sorted(cpu.number for cpu in chosen), max(1, min(len(cores), limit // workers)))


def _part(items: list[_T], index: int, count: int) -> list[_T]:
    """One of `count` even parts. Neighbouring parts share an item if there are too few."""
    start = index * len(items) // count
    return items[start : max(start + 1, (index + 1) * len(items) // count)]


def _listed(binding: str, workers: int, allowed: set[int]) -> list[list[int]]:
    def refusal(rule: str) -> ValueError:
        return ValueError(f"VLLM_CPU_OMP_THREADS_BIND needs {rule}, got {binding!r:.80}")

    lists = []
    for text in binding.split("|"):
        numbers: set[int] = set()
        for item in text.split(","):
            span = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", item)
            if not span or int(span[1]) > int(span[2] or span[1]):
                raise refusal("to be auto, nobind or lists of CPUs such as 0-3|4-6,8")
            numbers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
        if strangers := numbers - allowed:
            raise refusal(f"CPUs that this process may use, which {min(strangers)} is not")
        lists.append(sorted(numbers))
    if len(lists) < workers:
        raise refusal(f"a list for each of the {workers} workers on this machine")
    return lists


class Memory(NamedTuple):
    """The machine's memory in bytes, measured once the model is loaded."""

    total: int
    available: int
    held: int
    """The memory that one worker holds."""


def cache_bytes(
    memory: Memory, workers: int, size: int | None = None, fraction: float | None = None
) -> int:
    """Returns the bytes of each worker's KV cache. `size` is per worker, whereas `fraction` is the
    share of the machine's memory for all workers together."""
    free = max(0, min(memory.available, memory.total - workers * memory.held))
    if size is not None:
        setting = "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE"
    elif fraction is not None:
        setting = f"--gpu-memory-utilization {fraction}"
        size = int(fraction * memory.total) // workers - memory.held
        if size <= 0:
            raise ValueError(
                f"{setting} leaves no room for the KV cache: it allows "
                f"{fraction * memory.total / GIB:.2f} GiB of this machine's memory, and the model "
                f"and vLLM already hold {workers * memory.held / GIB:.2f} GiB"
            )
    else:
        return min(free // 4, _LARGEST_DEFAULT_CACHE) // workers
    if size * workers > free:
        raise ValueError(
            f"{setting} asks for {size * workers / GIB:.2f} GiB of KV cache on this machine, "
            f"which has {free / GIB:.2f} GiB free"
        )
    return size
