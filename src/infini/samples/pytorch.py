"""Sample calls of the operators that are ATen's own and have kernels of ours."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from infini.core import dtypes
from infini.samples import shapes
from infini.samples.generators import Array, FuzzGenerator, InputGenerator
from infini.samples.registry import Case, Workload, case, cases_of, variation_of, workloads_of

Arguments = dict[str, Any]
Shape = tuple[int, ...]

_VOCABULARIES = ((1, 50257), (1, 128256), (1, 248320), (16, 151936), (128, 50257))
_HIDDEN_STATES = ((1, 77, 384), (1, 512, 1024), (32, 128, 768), (8, 2048, 1024))
_ELEMENTWISE = ((13,), (3, 67), (37, 3420), (), (0, 4))


def _with_out(draw: InputGenerator, **arguments: Any) -> Arguments:
    sizes = [value.shape for value in arguments.values() if isinstance(value, np.ndarray)]
    return {**arguments, "out": draw.output(*np.broadcast_shapes(*sizes))}


def _narrower_output(draw: InputGenerator, arguments: Arguments) -> Iterator[Case]:
    if draw.dtype is dtypes.float32:
        out = draw.output(*arguments["out"].shape, dtype=dtypes.float16)
        yield Case("output in float16", {**arguments, "out": out})


def _unary(draw: InputGenerator, *shape: int) -> Arguments:
    return _with_out(draw, input=draw.normal(*shape))


def _unary_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from (Case(str(shape), _unary(draw, *shape)) for shape in _ELEMENTWISE)
    yield from _narrower_output(draw, _unary(draw, 3, 67))


@cases_of("tanh")
def _tanh_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _unary_cases(draw)
    for label, scale in (("large values", 256), ("small values", 0.01)):
        yield Case(label, _with_out(draw, input=draw.normal(3, 67, scale=scale)))


cases_of("exp")(_unary_cases)
workloads_of("exp", "tanh")(shapes.row_workloads(4096, _unary, *shapes.AWKWARD, (1, 128256)))


def _pair_cases(draw: InputGenerator, **options: Any) -> Iterator[Case]:
    def pair(left: Shape, right: Shape) -> Arguments:
        other = draw.array(draw.random.uniform(0.5, 2, right))
        return {"input": draw.normal(*left), "other": other, **options}

    for left, right in [*((shape, shape) for shape in _ELEMENTWISE), ((5, 1, 33), (4, 33))]:
        yield Case(f"{left} and {right}", _with_out(draw, **pair(left, right)))
    yield Case("a number", _with_out(draw, input=draw.normal(3, 67), other=1.75, **options))
    yield Case("in place", pair((3, 67), (67,)))
    yield from _narrower_output(draw, _with_out(draw, **pair((3, 67), (3, 67))))


cases_of("sub")(functools.partial(_pair_cases, alpha=0.375))


@cases_of("div")
def _div_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from _pair_cases(draw)
    for plain in _pair_cases(draw, rounding_mode=None):
        if plain.label in ("(13,) and (13,)", "a number", "in place"):
            yield plain._replace(label=f"{plain.label}, no rounding mode")


def _pair_workloads(draw: InputGenerator, **options: Any) -> Iterator[Workload]:
    def pair(draw: InputGenerator, *shape: int, is_column: bool = False) -> Arguments:
        other = draw.normal(shape[0], 1) if is_column else draw.normal(*shape)
        return _with_out(draw, input=draw.normal(*shape), other=other, **options)

    yield from shapes.row_workloads(4096, pair, *shapes.AWKWARD)(draw)
    yield Workload("16 x 151936, by a column", lambda: pair(draw, 16, 151936, is_column=True))


workloads_of("sub")(functools.partial(_pair_workloads, alpha=1))
workloads_of("div")(_pair_workloads)


def _mask(draw: InputGenerator, *shape: int) -> Array:
    return draw.normal(*shape, dtype=dtypes.bool_)


def _choice(draw: InputGenerator, *shape: int) -> Arguments:
    choices = {"input": draw.normal(*shape), "other": draw.normal(*shape)}
    return _with_out(draw, condition=_mask(draw, *shape), **choices)


def _masked_tokens(draw: InputGenerator, *shape: int) -> Arguments:
    return _with_out(
        draw, condition=_mask(draw, *shape[:-1], 1), input=draw.normal(*shape), other=0
    )


@cases_of("where")
def _where_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from (Case(str(shape), _choice(draw, *shape)) for shape in _ELEMENTWISE)
    yield Case("`other` broadcast", {**_choice(draw, 3, 67), "other": draw.normal(67)})
    yield Case("a number as `other`", _masked_tokens(draw, 2, 9, 67))
    yield Case("a number as `input`", {**_choice(draw, 3, 67), "input": -2.5})


@workloads_of("where")
def _where_workloads(draw: InputGenerator) -> Iterator[Workload]:
    yield from shapes.row_workloads(4096, _choice, *shapes.AWKWARD)(draw)
    masked = shapes.workload(_masked_tokens, draw, 32, 128, 768)
    yield masked._replace(label=f"{masked.label}, tokens or 0")


def _log_softmax(draw: InputGenerator, *shape: int, dim: int = -1, scale: float = 3) -> Arguments:
    return _with_out(draw, input=draw.normal(*shape, scale=scale), dim=dim, dtype=None)


@cases_of("log_softmax")
def _log_softmax_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape, dim in (((7,), 0), ((), -1), ((0, 8), 1), ((5, 77), -1), ((2, 9001), 1)):
        yield Case(f"{shape} along {dim}", _log_softmax(draw, *shape, dim=dim))
    yield Case("(3, 150, 45) along 1", _log_softmax(draw, 3, 150, 45, dim=1))
    yield Case("large values", _log_softmax(draw, 3, 37, scale=300))
    yield Case("with its dtype", {**_log_softmax(draw, 3, 37), "dtype": draw.dtype})


@workloads_of("log_softmax")
def _log_softmax_workloads(draw: InputGenerator) -> Iterator[Workload]:
    return (shapes.workload(_log_softmax, draw, *shape) for shape in (*_VOCABULARIES, (2048, 1000)))


def _reduced(shape: Shape, dim: int | list[int] | None, keepdim: bool) -> Shape:
    named = [dim] if isinstance(dim, int) else dim or range(len(shape))
    axes = {axis % len(shape) for axis in named}
    return tuple(
        1 if n in axes else size for n, size in enumerate(shape) if keepdim or n not in axes
    )


def _sum(draw: InputGenerator, shape: Shape, dim: list[int] | None, keepdim: bool) -> Arguments:
    """The terms lean to one side, so that a long sum does not cancel."""
    input = draw.array(draw.random.random(shape, np.float32) - 0.25)
    out = draw.output(*_reduced(shape, dim, keepdim))
    return {"input": input, "dim": dim, "keepdim": keepdim, "dtype": None, "out": out}


@cases_of("sum")
def _sum_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape, dim, keepdim in (
        ((5, 77), [-1], False),
        ((3, 9001), [1], True),
        ((3, 21, 77), [1], False),
        ((300, 45), [0], True),
        ((4, 5, 67), [0, 2], False),
        ((3, 67), None, False),
        ((), None, True),
    ):
        yield Case(f"{shape} over {dim}", _sum(draw, shape, dim, keepdim))
    # The mean of nothing is NaN, so this output starts as a number.
    yield Case("of nothing", {**_sum(draw, (3, 0), [1], False), "out": draw.array([1, 1, 1])})
    yield Case("with its dtype", {**_sum(draw, (5, 77), [], True), "dtype": draw.dtype})


@cases_of("mean")
def _mean_cases(draw: InputGenerator) -> Iterator[Case]:
    yield from cases_of.by_operator["sum"](draw)
    yield case("of all", input=draw.uniform(5, 77), dtype=None, out=draw.output())


@workloads_of("sum", "mean")
def _sum_workloads(draw: InputGenerator) -> Iterator[Workload]:
    along_rows = [(shape, -1) for shape in (*_VOCABULARIES[1::2], (2048, 768))]
    for shape, dim in [(shape, 1) for shape in _HIDDEN_STATES] + along_rows:
        label = f"{' x '.join(map(str, shape))}, over {dim}"
        yield Workload(label, functools.partial(_sum, draw, shape, [dim], False))


@variation_of("sum", "mean")
def _vary_sum(draw: FuzzGenerator) -> Case:
    rank = draw.option(1, 2, 3, 4)
    dim = [axis for axis in range(rank) if draw.option(False, True)]
    return Case("drawn", _sum(draw, tuple(draw.sizes(rank)), dim, draw.option(False, True)))


def _argmax(draw: InputGenerator, shape: Shape, dim: int | None, keepdim: bool) -> Arguments:
    out = draw.output(*_reduced(shape, dim, keepdim), dtype=dtypes.int64)
    return {"input": draw.normal(*shape), "dim": dim, "keepdim": keepdim, "out": out}


@cases_of("argmax")
def _argmax_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape, dim, keepdim in (
        ((5, 77), -1, False),
        ((1, 9001), 1, True),
        ((3, 21, 77), 1, False),
        ((3, 67), None, False),
        ((0, 3), 1, False),
        ((), None, True),
    ):
        yield Case(f"{shape} along {dim}", _argmax(draw, shape, dim, keepdim))


@workloads_of("argmax")
def _argmax_workloads(draw: InputGenerator) -> Iterator[Workload]:
    for shape in (*_VOCABULARIES, (2048, 64)):
        yield shapes.workload(lambda draw, *shape: _argmax(draw, shape, -1, False), draw, *shape)
    yield Workload("32 x 128 x 768, along 1", lambda: _argmax(draw, (32, 128, 768), 1, False))


@variation_of("argmax")
def _vary_argmax(draw: FuzzGenerator) -> Case:
    rank = draw.option(1, 2, 3)
    dim, keepdim = draw.option(None, *range(-rank, rank)), draw.option(False, True)
    return Case("drawn", _argmax(draw, tuple(draw.sizes(rank, least=1)), dim, keepdim))


def _topk(draw: InputGenerator, input: Array, k: int, dim: int, largest: bool = True) -> Arguments:
    shape = list(input.shape)
    shape[dim] = k
    outputs = {"values": draw.output(*shape), "indices": draw.output(*shape, dtype=dtypes.int64)}
    return {"input": input, "k": k, "dim": dim, "largest": largest, "sorted": True, **outputs}


def _without_ties(draw: InputGenerator, shape: Shape, dim: int) -> Array:
    """Each line is a permutation of values that are distinct even in 16 bits, for up to 12,000."""
    count = shape[dim]
    steps = np.arange(count)
    if draw.dtype is dtypes.float16:
        sizes = (0x2000 + steps // 2).astype(np.uint16).view(np.float16)
    else:
        sizes = ((0x3000 + steps // 2) << 16).astype(np.uint32).view(np.float32)
    order = draw.random.random(shape).argsort(dim)
    return draw.array(np.where(steps % 2, sizes, -sizes)[order])


@cases_of("topk")
def _topk_cases(draw: InputGenerator) -> Iterator[Case]:
    for shape, k, dim, largest in (
        ((5, 77), 5, -1, True),
        ((1, 9001), 20, 1, True),
        ((5, 77), 1, 1, True),
        ((3, 21, 7), 21, 1, False),
        ((0, 8), 2, 1, True),
    ):
        label = f"the {k} {'greatest' if largest else 'least'} of {shape} along {dim}"
        yield Case(label, _topk(draw, _without_ties(draw, shape, dim), k, dim, largest))


@workloads_of("topk")
def _topk_workloads(draw: InputGenerator) -> Iterator[Workload]:
    def make(shape: Shape, k: int) -> Arguments:
        return _topk(draw, draw.normal(*shape), k, -1)

    others = ((1, 128256), 5), ((1, 128256), 1000), ((2048, 64), 8)
    for shape, k in (*((shape, 50) for shape in _VOCABULARIES), *others):
        yield Workload(f"{k} of {shape[0]} x {shape[1]}", functools.partial(make, shape, k))


@variation_of("topk")
def _vary_topk(draw: FuzzGenerator) -> Case:
    """Special values may bring ties, so the results are judged by what defines them."""
    rank = draw.option(1, 2, 3)
    dim, largest = draw.option(*range(-rank, rank)), draw.option(False, True)
    input = draw.normal(*draw.sizes(rank))
    k = draw.between(0, min(input.shape[dim], draw.pick(1, 8, 100, 5000)))
    return Case("drawn", _topk(draw, input, k, dim, largest), judge=_judge_topk)


def _judge_topk(after: Arguments) -> None:
    input, values, indices = (
        np.moveaxis(after[name].astype(np.float64), after["dim"], -1)
        for name in ("input", "values", "indices")
    )
    best = np.sort(input)[..., :: -1 if after["largest"] else 1][..., : after["k"]]
    np.testing.assert_array_equal(values, best)
    np.testing.assert_array_equal(np.take_along_axis(input, indices.astype(np.int64), -1), best)
    if (np.diff(np.sort(indices)) == 0).any():
        raise AssertionError("`indices` names an element twice")
