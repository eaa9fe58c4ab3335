"""`add`'s `auto_tuning`, timed by Triton's own benchmark on a device whose clock is scripted."""

import contextlib
import os
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from infini import ops
from tests.support.accelerators import OnDevice
from tests.support.null_gpu import empty, gpu
from tests.support.operators import forget_plans
from tests.support.processes import run_python
from tests.support.triton_workers import SLOT, interpreted, launching

COUNT = 8192
SLOW, FAST, SLOWER = ({"constexprs": {"BLOCK_SIZE": size}} for size in (2048, 512, 256))
MILLISECONDS = {2048: 2, 512: 1, 256: 4, 1024: 8, 4096: 8}


def tile(launch):
    return launch.code.src.constants[(launch.code.src.fn.arg_names.index("TILE"),)]


def allocating_on_the_host():
    """A tensor on the null GPU cannot be sliced."""

    def allocator(place, size):
        return lambda: torch.empty(size, dtype=torch.uint8)

    return mock.patch("infini.backends.triton.device.allocator", allocator)


@contextlib.contextmanager
def device(folder=None):
    """Has an empty cache, and yields a function that returns the launches of one tuned `add`."""
    import triton

    from infini.backends.triton import tuning

    state = SimpleNamespace(clock=0, is_capturing=lambda: False, name="One", waits=0)

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = state.clock

        def elapsed_time(self, end):
            return end.time - self.time

    def advance(launch):
        state.clock += MILLISECONDS[tile(launch)]

    def synchronize():
        state.waits += 1

    def add(*tensors, count=COUNT, stream=None, **settings):
        seen.clear()
        config = {"auto_tuning": {"candidates": [SLOW, FAST, SLOWER], **settings}}
        x, y, out = tensors or [empty(count) for _ in range(3)]
        ops.add(x, y, 2.0, out, config=config, stream=stream)
        return list(seen)

    def restart():
        forget_plans()
        tuning._WINNERS.clear()

    state.add, state.restart = add, restart
    functions = {
        "Event": Event,
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: state.is_capturing(),
        "get_device_name": lambda number: state.name,
    }
    with (
        tempfile.TemporaryDirectory() as state.folder,
        mock.patch.dict(os.environ, INFINI_OPS_CACHE_DIR=folder or state.folder),
        mock.patch.multiple(gpu().plugin, create=True, **functions),
        mock.patch.object(triton.runtime.driver.active, "get_empty_cache_for_benchmark"),
        allocating_on_the_host(),
        gpu().watching(advance) as seen,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", RuntimeWarning)
        restart()
        yield state


def tiles(launches):
    return [tile(launch) for launch in launches]


@launching
def test_the_fastest_is_found_once_and_kept_for_that_device():
    with device() as on:
        *trials, last = tiles(on.add())
        assert (set(trials), last) == ({2048, 512, 256}, 512)
        waits = on.waits
        assert tiles(on.add()) == [512]
        on.restart()
        assert tiles(on.add()) == [512]
        assert on.waits == waits
        on.restart()
        on.name = "Another"
        assert len(on.add()) > 1


@pytest.mark.slow
@launching
def test_a_later_process_times_nothing():
    code = """
        from tests.backends.triton.test_tuning import device, tiles
        with device({!r}) as on:
            print(tiles(on.add()))
    """
    with device() as on:
        on.add()
        assert run_python(code.format(on.folder))[0] == "[512]"


@pytest.mark.slow
@launching
def test_without_candidates_ours_are_timed():
    with device() as on:
        *trials, last = on.add(candidates=[])
    assert len({trial.code for trial in trials}) == 5
    assert tile(last) == 512


@launching
def test_the_times_asked_for_are_spent():
    with device() as on:
        usual = tiles(on.add(warmup_milliseconds=4, repetition_milliseconds=8))
        warmer = tiles(on.add(warmup_milliseconds=44, repetition_milliseconds=8))
        longer = tiles(on.add(warmup_milliseconds=4, repetition_milliseconds=88))
    assert [each.count(256) - usual.count(256) for each in (warmer, longer)] == [10, 20]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [False, True]), ({"keys": ["n"]}, [True, True]), ({"keys": []}, [False, False])],
)
@launching
def test_keys_say_which_sizes_are_tuned_apart(settings, expected):
    with device() as on:
        on.add(**settings)
        assert [len(on.add(count=n, **settings)) > 1 for n in (COUNT - 1, COUNT + 1)] == expected


@launching
def test_only_the_last_launch_writes_to_the_callers_memory():
    x = empty(COUNT)
    with device() as on:
        *trials, last = on.add(x, x, x, stream=40)
    assert last.arguments["out"] == x.data_ptr()
    assert {(trial.arguments["x0"], trial.stream) for trial in trials} == {(x.data_ptr(), 40)}
    assert all(abs(trial.arguments["out"] - x.data_ptr()) >= 4 * COUNT for trial in trials)


@pytest.mark.parametrize("step", [1, 3, -2])
@launching
def test_trials_have_room_for_any_strides(step):
    from infini.backends.triton import tuning
    from infini.runtime import readers

    out = OnDevice(np.zeros(101, np.float32)[1:][::step])
    gpu()
    with allocating_on_the_host():
        memory = tuning._memory_like(readers.describe(out, 0))
    ends = [memory.storage_offset() + 4 * step * index for index in (0, out.shape[0] - 1)]
    assert 0 <= min(ends) <= max(ends) + 4 <= memory.untyped_storage().nbytes()
    assert memory.data_ptr() % 16 == out.data_ptr() % 16


@pytest.mark.parametrize(("stream", "captured"), [(None, 0), (40, 40), (40, 0)])
@launching
def test_tuning_waits_until_a_capture_is_over(stream, captured):
    with device() as on:
        on.is_capturing = lambda: gpu().plugin.raw_stream(0) == captured
        assert tiles(on.add(stream=stream) + on.add(stream=stream)) == [2048] * 2
        assert not on.waits
        on.is_capturing = lambda: False
        assert tiles(on.add(stream=stream))[-1] == 512


@contextlib.contextmanager
def failing_to_compile(*sizes):
    from infini.backends.triton import program
    from infini.backends.triton.launch import Launch

    def compile(launch, aligned, real=Launch.compile):
        if launch.arguments["TILE"] in sizes:
            raise RuntimeError("too wide")
        return real(launch, aligned)

    with mock.patch.object(Launch, "compile", compile), mock.patch.dict(program._FAILURES):
        yield


@launching
def test_a_candidate_that_does_not_compile_is_passed_over():
    with device() as on:
        with failing_to_compile(2048):
            assert set(tiles(on.add())) == {512, 256}
        on.restart()
        with failing_to_compile(512):  # The winner that the cache names.
            assert tiles(on.add())[-1] == 2048
        config, x = {"auto_tuning": {"candidates": [FAST, SLOW]}}, empty(COUNT)
        with failing_to_compile(512, 2048), pytest.raises(NotImplementedError, match="too wide"):
            ops.add(x, x, 2.0, x, config=config, implementation_index=0)


@pytest.mark.parametrize("is_signed", [False, True])
@launching
def test_a_damaged_entry_is_tuned_again(is_signed):
    from infini.core import cache

    with device() as on:
        on.add()
        (entry,) = Path(on.folder).iterdir()
        entry.write_bytes(entry.read_bytes().replace(b"512", b"256"))
        if is_signed:
            cache.write(entry.name, b"\xff no candidate")
        on.restart()
        *trials, last = tiles(on.add())
        assert (len(set(trials)), last) == (3, 512)
        on.restart()
        assert tiles(on.add()) == [512]


@launching
def test_a_device_that_cannot_be_timed_gets_the_first_candidate():
    with device() as on:
        with (
            mock.patch("triton.testing.do_bench", side_effect=torch.OutOfMemoryError("full")),
            pytest.warns(RuntimeWarning, match="add is not tuned. OutOfMemoryError: full"),
        ):
            assert tiles(on.add() + on.add()) == [2048] * 2
        assert not os.listdir(on.folder)


@interpreted
def test_the_interpreter_adds_once_in_place():
    x = np.arange(600, dtype=np.float32)
    ops.add(x, x, x, config={"auto_tuning": {}}, implementation_index=SLOT)
    assert x.tolist() == list(range(0, 1200, 2))


@interpreted
def test_malformed_settings_only_stop_the_tuning():
    x = np.ones(3, np.float32)
    for settings, message in (
        ({"warmup_milliseconds": -1}, "from 0 to 10000, got -1"),
        ({"repetition_milliseconds": float("inf")}, "10000, got inf"),
        ({"keys": "n"}, "keys.* a list of names, got 'n'"),
        ({"candidates": {}}, "a list of dicts, got {}"),
        ({"candidates": [{}, {"num_warps": 3}]}, r"\[1\]` needs num_warps"),
        ({"candidates": [{"auto_tuning": {}}]}, "got 'auto_tuning'"),
    ):
        config = {"auto_tuning": settings}
        assert ops.add(x, x, config=config, implementation_index=0).tolist() == [2] * 3
        with pytest.warns(RuntimeWarning, match=f"^add is not tuned. `config.*{message}"):
            assert ops.add(x, x, config=config, implementation_index=SLOT).tolist() == [2] * 3
