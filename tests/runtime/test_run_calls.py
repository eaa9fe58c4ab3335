"""`infini.run_calls` does what a loop over the calls does. A call is queued once it has a plan."""

import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from infini import ops, run_calls
from tests.support.calls import normal, on_threads
from tests.support.processes import run_python


def one_by_one(calls):
    for function, *arguments in calls:
        function(*arguments)


def after_layers(run, rows, count=40):
    """Each call reads what the last one wrote. Some use one thread and some several."""
    x, weight, scale = normal(rows, 256), normal(512, 256, scale=0.1), normal(256)
    wide, gated = np.zeros((rows, 512), np.float32), np.zeros_like(x)
    layer = [
        (ops.linear, x, weight, None, wide),
        (ops.silu_and_mul, wide, gated),
        (ops.add, x, gated, x),
        (ops.rms_norm, x, scale, 1e-6, x),
    ]
    run(layer * count)
    return x


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_results_are_those_of_the_loop(rows, threads):
    with on_threads(threads):
        assert np.array_equal(after_layers(run_calls, rows), after_layers(one_by_one, rows))


def test_several_threads_at_once():
    expected = after_layers(one_by_one, 3)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: after_layers(run_calls, 3), range(8)):
            assert np.array_equal(result, expected)


@pytest.mark.parametrize("count", [0, 127, 128, 129, 700])
def test_more_calls_than_the_queue_holds(count):
    total, one, joined = np.zeros(2), np.ones(2), np.zeros(60)
    run_calls([(ops.add, total, one, total), (ops.cat, [total] * 30, 0, joined)] * count)
    run_calls([(ops.add, total, one, total)] * count)
    assert (joined == count).all()
    assert (total == 2 * count).all()


def test_other_calls_see_the_results_before_them():
    total, one, copy, seen = np.zeros(1), np.ones(1), np.zeros(1), []
    copying = types.SimpleNamespace(__dlpack__=lambda **options: total.copy().__dlpack__(**options))
    step = (ops.add, total, one, total)
    note = (lambda: seen.append((total.item(), copy.item())),)
    run_calls([step, step, (ops.relu, copying, copy), step, note] * 3)
    assert seen == [(3, 2), (6, 5), (9, 8)]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (np.array([0, 9]), IndexError, "^embedding: "),
        (np.array([0, 1, 2]), ValueError, "^embedding: "),
        ("text", TypeError, "^embedding: "),
    ],
)
def test_calls_before_an_error_run_and_those_after_it_do_not(ids, error, message):
    total, one = np.zeros(1 << 17), np.ones(1 << 17)
    table, out = np.ones((4, 3)), np.zeros((2, 3))
    step = (ops.add, total, one, total)
    one_by_one([step, (ops.embedding, np.arange(2), table * 0, out)])
    with pytest.raises(error, match=message):
        run_calls([step, step, (ops.embedding, ids, table, out), step])
    assert (total == 3).all()
    assert not out.any()


SHORT_OF_MEMORY = """
    import resource, numpy as np
    from pathlib import Path
    from infini import ops, run_calls

    total, one, memory = np.zeros(1), np.ones(1), np.zeros(1 << 25, np.float32)
    step = (ops.add, total, one, total)
    calls = [step, step, (ops.relu, memory[:-1], memory[1:]), step]
    run_calls(calls)

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + memory.nbytes // 2, most))
    total[0] = 0
    try:
        run_calls(calls)
    except MemoryError as error:
        print(total.item(), error)
"""


def test_calls_before_one_that_gets_no_scratch_memory_run():
    assert run_python(SHORT_OF_MEMORY)[0].startswith("2.0 relu: cannot allocate")


def test_indices_are_checked_when_their_call_is_reached():
    ids, table, out = np.array([7]), np.arange(4.0)[:, None], np.zeros((1, 1))
    calls = [(ops.copy, np.array([2]), False, ids), (ops.embedding, ids, table, out)]
    for _ in range(2):
        ids[0], out[0] = 7, 0
        run_calls(calls)
        assert out.item() == 2


def test_autograd_learns_of_the_writes():
    x, out = torch.ones(4), torch.zeros(4)
    for _ in range(2):
        before = out._version
        run_calls([(ops.relu, x, out)])
        assert (out._version > before, x._version) == (True, 0)


@pytest.mark.parametrize("wrong", [(), [ops.relu], (3, 4), None])
def test_a_malformed_list_runs_nothing(wrong):
    out = np.zeros(1)
    with pytest.raises(TypeError, match=r"^run_calls: `calls\[1\]` needs to be a tuple that"):
        run_calls([(ops.relu, np.ones(1), out), wrong])
    assert not out.any()
    with pytest.raises(TypeError, match="`calls` needs to be a list or a tuple, got dict"):
        run_calls({})


def test_the_list_may_be_emptied_meanwhile():
    total, calls = np.zeros(1), []
    calls += [(calls.clear,), *[(ops.add, total, np.ones(1), total) for _ in range(5)]]
    run_calls(calls)
    assert total.item() == 5
