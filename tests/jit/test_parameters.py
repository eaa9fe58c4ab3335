"""Tracing holds a kernel's arguments to its annotations."""

import numpy as np
import pytest

from infini import jit
from infini.backends.cpu.drivers.layout import Batches
from infini.backends.cpu.drivers.standalone import standalone
from infini.jit import Array, Const, Value


def fill(
    task: Value, out: Array, rows: Batches[Value], number: Value, negate: Const[bool], times=1
):
    for row in rows.of(task):
        out[row] = (-number if negate else number) * times


def run(*arguments, **constants):
    def plan(program, out):
        program.run(jit.kernel(fill), 1, out, *arguments, cost=0, **constants)

    out = np.zeros(3, np.int64)
    standalone(plan)(out)
    return out.tolist()


def test_arguments_that_match_are_passed():
    assert run(Batches(2, 2), 7, negate=True) == [-7, -7, 0]
    assert run(Batches(2, 2), 7, False, 3) == [21, 21, 0]


@pytest.mark.parametrize(
    ("arguments", "constants", "message"),
    [
        ((Batches(2, 2), True, True), {}, "`number` of fill needs `Const` to compile in True"),
        ((Batches(2, 2), 7, 1), {}, "`negate` of fill needs .*bool.*, got a run-time int64"),
        ((Batches(2, 2), 7), {"negate": 1}, "`negate` of fill needs .*bool.*, got 1"),
        ((Batches(2, 2), 7, True), {"times": 2}, "`times` of fill needs `Const`"),
        ((Batches(2, 2), None, True), {}, "`number` of fill needs .*Value.*, got None"),
        ((Batches(2, True), 7, True), {}, r"`rows` of fill .* got \(a run-time int64, True\)"),
        (((2, 2), 7, True), {}, "`rows` of fill needs .*Batches"),
    ],
)
def test_a_mismatch_names_the_parameter(arguments, constants, message):
    with pytest.raises(jit.TraceError, match=message):
        run(*arguments, **constants)
