import numpy as np
import pytest

from infini import jit
from infini.backends.cpu.drivers.standalone import standalone
from infini.core import dtypes
from infini.jit import Span, compiler
from infini.jit.targets import host_targets
from tests.support.operators import target_with_lanes
from tests.support.processes import run_python


def run(function, *arrays):
    kernel = jit.kernel(function)
    standalone(lambda program, *tensors: program.run(kernel, 1, *tensors, cost=0))(*arrays)


def test_a_python_if_on_a_traced_value_points_at_its_line():
    def kernel(task, x):
        if x[0] > 0:
            x[0] = 0.0

    with pytest.raises(jit.TraceError, match=r"(?s)use `when`.*test_language.py.*if x\[0\] > 0:"):
        run(kernel, np.ones(3, np.float32))


def test_a_value_that_escapes_its_loop_points_at_its_line():
    def kernel(task, x):
        total = x[0]
        for place in jit.loop(x.shape[0]):
            total = total + x[place]
        x[0] = total

    with pytest.raises(jit.TraceError, match=r"(?s)`Variable`.*x\[0\] = total"):
        run(kernel, np.ones(3, np.float32))


def test_break_from_a_traced_loop_is_refused():
    def kernel(task, x):
        for _ in jit.loop(x.shape[0]):
            break

    with pytest.raises(jit.TraceError, match="left with `break`"):
        run(kernel, np.ones(3, np.float32))


@pytest.mark.parametrize("start", [-1, 5])
def test_the_checked_mode_stops_a_stray_store(start):
    def kernel(task, x):
        x[Span(start, 4)] = 0.0

    memory = np.ones(24, np.float32)
    checked = jit.current_target()._replace(checked=True)
    with jit.using_target(checked), pytest.raises(RuntimeError, match="status -1"):
        run(kernel, memory[8:16])
    assert memory.all()


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_moves_between_lanes(lanes):
    def kernel(task, square, turned, sums, extremes):
        span = Span(0, lanes)
        rows = [square[row, span] for row in range(lanes)]
        for number, column in enumerate(jit.transpose(rows)):
            turned[number, span] = column
        sums[span] = jit.sum_each(rows)
        extremes[0], extremes[1] = jit.reduce_min(rows[1]), jit.reduce_max(rows[1])

    square = np.random.default_rng(0).integers(-99, 99, (lanes, lanes)).astype(np.float32)
    turned, sums, extremes = np.empty_like(square), np.empty_like(square[0]), np.empty(2, "f")
    with jit.using_target(target_with_lanes(lanes)):
        run(kernel, square, turned, sums, extremes)
    assert (turned == square.T).all()
    assert (sums == square.sum(1)).all()
    assert extremes.tolist() == [square[1].min(), square[1].max()]


def test_an_unresolved_symbol_is_an_error():
    module = "declare i32 @absent()\ndefine i32 @kernel() {\n%r = call i32 @absent()\nret i32 %r\n}"
    with pytest.raises(RuntimeError, match="unresolved symbol"):
        compiler.load("broken", module, jit.current_target())


def test_the_debug_switch_prints_ir_and_assembly_for_the_capped_target():
    target = host_targets()[-1]
    code = "import numpy, infini; infini.ops.silu(numpy.ones(3))"
    _, errors = run_python(code, INFINI_OPS_DEBUG=3, INFINI_OPS_CPU=target.name)
    assert f"ms for {target.name}" in errors
    assert "define i32 @kernel" in errors
    assert "\nkernel:" in errors
    _, errors = run_python(code, status=1, INFINI_OPS_CPU="mmx")
    assert "INFINI_OPS_CPU needs one of" in errors


def test_dtypes_do_not_mix():
    def kernel(task, x):
        x[0] = x[0] + jit.constant(1, dtypes.float64)

    with pytest.raises(jit.TraceError, match="float32 and float64 do not mix"):
        run(kernel, np.ones(3, np.float32))
