"""The gated RMS norm. Memory is read once: the second pass finds the group in the cache."""

from collections.abc import Sequence

from infini import jit
from infini.backends.cpu.drivers import layout
from infini.backends.cpu.drivers.formulas import EXP_EFFORT
from infini.backends.cpu.drivers.mapping import all_bfloat16
from infini.backends.cpu.drivers.planners import implements
from infini.backends.cpu.drivers.program import BYTES_PER_NANOSECOND, Program
from infini.core import dtypes
from infini.core.tensor import Number, Tensor
from infini.jit import Array, Const, Span, Value
from infini.lang import formulas
from infini.lang.vectors import inlined


@implements("rms_norm_gated", in_place=["x", "z"])
def rms_norm_gated(
    program: Program,
    x: Tensor,
    weight: Tensor | None,
    z: Tensor,
    eps: Number,
    group_size: int | None,
    norm_before_gate: bool,
    activation: str,
    out: Tensor,
) -> None:
    size = group_size or x.shape[-1]
    tensors = [x, z, out] if weight is None else [x, z, out, weight.broadcast_to(x.shape)]
    groups = [tensor.unflatten(-1, (x.shape[-1] // size, size)) for tensor in tensors]
    gated = None
    if not norm_before_gate:
        gated = program.thread_buffer(dtypes.working_float(x.dtype), (size,))
    cost = x.size * (3 * x.dtype.size / BYTES_PER_NANOSECOND + EXP_EFFORT)
    tasks, rows = layout.batches(x.size // size, cost)
    program.run(
        _gated_norm,
        tasks,
        *(tuple(layout.merge_axes(groups, x.rank, minimum=2)), gated, eps, rows),
        cost=cost,
        flush_denormals=True,
        is_sigmoid=activation == "sigmoid",
    )


@jit.kernel
def _gated_norm(
    task: Value,
    tensors: Sequence[Array],
    gated: Array | None,
    eps: Value,
    rows: layout.Batches[Value],
    *,
    is_sigmoid: Const[bool],
) -> None:
    """Normalises and gates each group. If the gate comes first, `gated` holds the gated inputs."""
    shape, dtype = tensors[0].shape, dtypes.working_float(tensors[0].dtype)
    unroll = 4 if all(array.has_unit_stride for array in tensors) else 1
    paired = all_bfloat16(*tensors) and gated is None

    def gate(z: Array, span: Span) -> Value:
        formula = formulas.sigmoid if is_sigmoid else formulas.silu
        return inlined(formula, z[span], fast_math=z.dtype.size < 4)

    for row in rows.of(task):
        # Giving all tensors one shape lets them share the divisions of the row number.
        x, z, out, *weights = (each.restrided(shape, each.strides).row(row) for each in tensors)
        squares = jit.Sum(dtype, unroll)
        for span in jit.summed_spans([squares], shape[-1], unroll, paired):
            value = x[span]
            if gated is not None:
                gated[span] = value = jit.select(span.mask(), value * gate(z, span), 0)
            squares.add_product(value, value)
        scale = 1 / jit.sqrt(squares.total() / jit.index(shape[-1]).to(dtype) + eps.to(dtype))
        for span in jit.spans(shape[-1], jit.lanes_of(dtype), unroll, paired):
            y = (x if gated is None else gated)[span] * scale
            y = y * weights[0][span].to(dtype) if weights else y
            out[span] = y * gate(z, span) if gated is None else y
