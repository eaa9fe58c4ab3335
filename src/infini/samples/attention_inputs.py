"""The sizes and inputs that the samples of all attention operators share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from infini.core.dtypes import float32, int32
from infini.samples.generators import FuzzGenerator, InputGenerator
from infini.samples.registry import Workload

Heads = tuple[int, int, int]
"""The number of query heads, the number of KV heads, and the head size."""

SMALL, LARGE, _ONE_KV_HEAD = (9, 3, 64), (32, 8, 128), (8, 1, 128)
UNGROUPED = 32, 32, 64
PREFILLS = (
    ([512], SMALL),
    ([4096], SMALL),
    ([512], LARGE),
    ([2048], LARGE),
    ([4096], LARGE),
)
_DECODES = (
    (1, 128, SMALL),
    (1, 2048, SMALL),
    (1, 128, LARGE),
    (1, 4096, LARGE),
    (1, 32768, LARGE),
    (16, 512, LARGE),
    (1, 32768, _ONE_KV_HEAD),
)


def describe(heads: Heads) -> str:
    return f"heads {heads[0]}/{heads[1]} x {heads[2]}"


def varied_heads(draw: FuzzGenerator) -> Heads:
    kv_heads = draw.pick(1, 1, 2, 3)
    return kv_heads * draw.option(1, 1, 2, 3, 4, 7), kv_heads, draw.option(1, 8, 23, 46, 64, 136)


def varied_lengths(draw: FuzzGenerator, heads: Heads) -> tuple[list[int], list[int]]:
    """Returns random numbers of queries and of keys for each sequence of a batch."""
    batch = draw.pick(1, 1, 2, 3, 5)
    pairs = [draw.sizes(2, room=2 / (batch * heads[0])) for _ in range(batch)]
    most = 64 * draw.volume // (batch * heads[0] * heads[2]) + 2
    return [min(n, most) for n, _ in pairs], [min(n, most) for _, n in pairs]


def varied_slopes(draw: FuzzGenerator, *shape: int) -> Any:
    return draw.option(None, None, draw.uniform(*shape, dtype=float32) / 4)


def varied_scores(draw: FuzzGenerator, keys: Sequence[int], heads: Heads) -> dict[str, Any]:
    return {
        "causal": draw.pick(False, True),
        "window_size": [draw.pick(-1, -1, draw.between(0, max(keys))) for _ in range(2)],
        "softcap": draw.option(0.0, 0.0, draw.pick(0.5, 3.0, 50.0)),
        "softmax_scale": draw.pick(None, None, 0.1, -0.1, 0.0),
        "alibi_slopes": varied_slopes(draw, *draw.pick((), (len(keys),)), heads[0]),
    }


def varied_page(draw: FuzzGenerator) -> int:
    return draw.pick(1, 3, 16, 16, 64)


def in_float32(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """Widens the named 16-bit tensors to float32, which changes no value."""
    narrow = [name for name in names if name in arguments and arguments[name].itemsize == 2]
    return arguments | {name: arguments[name].astype(np.float32) for name in narrow}


def free_pages(
    table: Any, page: int, queries: Sequence[int], keys: Sequence[int], window: Sequence[int]
) -> None:
    """Marks the pages before each sequence's window as freed."""
    if table is not None and window[0] >= 0:
        for row, own_queries, own_keys in zip(table, queries, keys, strict=True):
            row[: max(own_keys - own_queries - window[0], 0) // page] = -1


def prefill_workload(
    make: Callable[..., dict[str, Any]], lengths: list[int], heads: Heads
) -> Workload:
    return Workload(
        f"causal {' + '.join(map(str, lengths))}, {describe(heads)}",
        functools.partial(make, lengths, lengths, heads),
        flops=sum(2 * length * (length + 1) for length in lengths) * heads[0] * heads[2],
    )


def decode_workloads(
    make: Callable[..., dict[str, Any]],
    draw: InputGenerator,
    caches: tuple[str, ...],
    item: int = 0,
) -> Iterator[Workload]:
    for batch, length, heads in _DECODES:
        yield Workload(
            f"decode {batch} x {length}, {describe(heads)}",
            functools.partial(make, [length] * batch, heads),
            flops=4 * batch * length * heads[0] * heads[2],
            moved_bytes=2 * batch * length * heads[1] * heads[2] * (item or draw.dtype.size),
            cold=caches,
        )


def keys_and_values(
    draw: InputGenerator, rows: int, length: int, heads: Heads, page: int
) -> tuple[Any, Any, Any]:
    """Returns random keys, values and a block table, which is `None` if `page` is 0."""
    shape, table = (rows, length), None
    if page:
        pages = -(-length // page)
        shape, table = (
            (rows * pages + 1, page),
            draw.distinct(rows * pages + 1, rows, pages, dtype=int32),
        )
    return draw.normal(*shape, *heads[1:]), draw.normal(*shape, *heads[1:]), table
