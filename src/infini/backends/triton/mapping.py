"""Runs elementwise formulas over tensors, and handles strides, broadcasting, tiles and tails."""

import functools
from collections.abc import Sequence
from typing import Any

from infini.backends.triton import formulas, layout
from infini.backends.triton.program import Program, exactly
from infini.core import dtypes
from infini.core.dtypes import DType
from infini.core.integers import ceil_div
from infini.core.tensor import Number, Options, Tensor
from infini.lang import Value, graphs
from infini.lang.graphs import Formula, Graph

# A Triton function has a fixed number of parameters, so each formula gets a kernel generated from
# this template.
_KERNEL = """
@kernel("count", "size1", {varying})
def _map_elements(
    first_task, count, size1, size2, {parameters}
    FAST_MATH: tl.constexpr, TILE: tl.constexpr, INDEX: tl.constexpr,
):
    start = this_task(first_task, INDEX) * TILE
    index = start + tl.arange(0, TILE)
    {located}
    # A mask that may end anywhere rules out wide loads, so only the last tile has one.
    if start + TILE <= count:
        tl.store(out, narrow(formula({whole}FAST_MATH), out.dtype.element_ty))
    else:
        mask = index < count
        tl.store(out, narrow(formula({masked}FAST_MATH), out.dtype.element_ty), mask)
"""
_STRIDES = "{0}_stride0, {0}_stride1, {0}_stride2"


def map_elements(
    program: Program,
    formula: Formula,
    out: Tensor,
    *operands: object,
    fast_math: bool = False,
    config: Options | None = None,
) -> None:
    """Plans `out = formula(*operands)`.

    The formula sees 16-bit floats as float32, and a `Number` in the same dtype as the last tensor.
    Other operands are compile-time constants.
    """
    last = [x.dtype for x in operands if isinstance(x, Tensor)][-1]
    kinds = [
        _widened(x.dtype if isinstance(x, Tensor) else last)
        if isinstance(x, Tensor | Number)
        else x
        for x in operands
    ]
    map_graph(program, graphs.trace(formula, *kinds), out, operands, fast_math, config)


def _widened(dtype: DType) -> DType:
    return dtypes.float32 if dtype in dtypes.HALVES else dtype


def map_graph(
    program: Program,
    graph: Graph,
    out: Tensor,
    operands: Sequence[object],
    fast_math: bool = False,
    config: Options | None = None,
) -> None:
    """Plans `out = graph(*operands)`, with the tensors broadcast to the shape of `out`.

    `fast_math` allows a faster, approximate division if the output is a 16-bit float. `config`
    holds launch options, as in `add`.
    """
    inputs = [x for x in operands if isinstance(x, Tensor | Number)]
    tensors, numbers = {"out": out}, {}
    for number, (operand, dtype) in enumerate(zip(inputs, graph.inputs, strict=True)):
        if isinstance(operand, Tensor):
            tensors[f"x{number}"] = operand.broadcast_to(out.shape)
        else:
            numbers[f"x{number}"] = exactly(operand, dtype)
    kernel = formulas.defined(_source(graph, tuple(numbers)), "_map_elements")
    chosen = config.items if config else {}
    tile = chosen.get("constexprs", {}).get("BLOCK_SIZE", program.limits.tile)
    ordered = in_memory_order(list(tensors.values()), out.rank)
    for piece in layout.pieces(ordered, out.rank, kept=3) if out.size else ():
        views = zip(tensors, piece, strict=True)
        passed: dict[str, Any] = {name: layout.padded(view, 3) for name, view in views} | numbers
        program.launch(
            kernel,
            ceil_div(piece[0].size, tile),
            warps=chosen.get("num_warps", 4),
            stages=chosen.get("num_stages", 0),
            **passed,
            count=piece[0].size,
            **layout.inner_sizes(piece[0]),
            FAST_MATH=fast_math and out.dtype.size < 4,
            TILE=tile,
        )


@functools.cache
def _source(graph: Graph, numbers: tuple[str, ...]) -> str:
    inputs = {f"x{number}": formulas.type_name(x) for number, x in enumerate(graph.inputs)}
    tensors = ["out", *(name for name in inputs if name not in numbers)]

    def read(mask: str) -> str:
        return "".join(
            f"tl.full((TILE,), from_bits({x}, {kind}), {kind}), "
            if x in numbers
            else f"widen(tl.load({x}{mask})).to({kind}), "
            for x, kind in inputs.items()
        )

    return formulas.source_of(graph) + _KERNEL.format(
        varying=", ".join(map(repr, numbers)),
        parameters="".join(
            [
                *(f"{x}: tl.int64, " for x in numbers),
                *(f"{x}, {_STRIDES.format(x)}, " for x in tensors),
            ]
        ),
        located="\n    ".join(
            f"{x} += offsets(index, size1, size2, {_STRIDES.format(x)}, INDEX)" for x in tensors
        ),
        whole=read(""),
        masked=read(", mask"),
    )


def in_memory_order(tensors: list[Tensor], count: int) -> list[Tensor]:
    """Permutes the `count` leading axes of all tensors so that the first's strides descend."""
    first = tensors[0]
    places = [axis for axis, size in enumerate(first.shape[:count]) if size > 1]
    moved = iter(sorted(places, key=lambda axis: -abs(first.strides[axis])))
    order = [next(moved) if axis in places else axis for axis in range(first.rank)]
    return [tensor.permute(*order) for tensor in tensors]


def _identity(x: Value) -> Value:
    return x


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.reinterpret(dtypes.SIGNED_OF_BITS.get(tensor.dtype.bits, tensor.dtype))


def copy(program: Program, source: Tensor, out: Tensor) -> None:
    """Plans a copy that is bit for bit if the dtypes are the same, and converts otherwise."""
    if source.dtype is out.dtype:
        source, out = as_bits(source), as_bits(out)
    map_elements(program, _identity, out, source)


def staged(program: Program, tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """Plans a dense copy in scratch memory, made after the steps planned so far, and returns it."""
    buffer = program.buffer(dtype or tensor.dtype, tensor.shape)
    copy(program, tensor, buffer)
    return buffer
