import os

import numpy as np
import pytest
import torch

import infini
from infini import ops
from infini.runtime import threads
from tests.support.processes import run_python

PRELUDE = """
import os, numpy as np
x = np.arange(1 << 20, dtype=np.float32).reshape(512, -1)
def is_right():
    from infini import ops
    ops.add(x, x, out := np.zeros_like(x))
    return bool((out == 2 * x).all())
def helpers():
    def name(thread):
        try:
            return open(f"/proc/self/task/{thread}/comm").read().strip()
        except OSError:  # It has just ended.
            return None
    return [thread for thread in os.listdir("/proc/self/task") if name(thread) == "infini"]
def in_child():
    if not (child := os.fork()):
        os._exit(0 if is_right() else 1)
    return os.waitpid(child, 0)[1]
"""


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)  # A passive child would never borrow.
    torch_threads = torch.get_num_threads()
    yield
    infini.set_num_threads(None)
    torch.set_num_threads(torch_threads)


def test_the_count_follows_torch_unless_it_is_set():
    torch.set_num_threads(1)
    assert infini.get_num_threads() == 1
    infini.set_num_threads(3)
    ops.silu(np.ones(1 << 18))
    assert (infini.get_num_threads(), torch.get_num_threads()) == (3, 1)
    with pytest.raises(ValueError, match="1 to 1024, got 0"):
        infini.set_num_threads(0)


@pytest.mark.parametrize(
    "before",
    [
        "assert is_right()",
        "import infini, torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()",
        "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()",
    ],
    ids=["our work", "torch's work", "torch's work before we are imported"],
)
def test_a_child_works_after_threaded_work(before):
    code = f"{PRELUDE}{before}\nprint(in_child(), is_right())"
    assert run_python(code, INFINI_OPS_THREADS=2)[0] == "0 True"


def test_a_child_forked_before_the_first_call_has_threads_and_can_use_torch():
    code = """
import infini
def count_in_child():
    if not (child := os.fork()):
        os._exit(infini.get_num_threads())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print(count_in_child())
import signal, torch
torch.set_num_threads(2); torch.ones(1 << 22).exp()
print(count_in_child(), flush=True)
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(int((infini.ops.add(x, x, implementation_index=8) != 2 * x).any()))
print(os.waitpid(child, 0)[1])
"""
    assert run_python(PRELUDE + code, INFINI_OPS_THREADS=2)[0].split() == ["2", "2", "0"]


def test_a_child_that_is_the_first_to_import_us_may_fork_at_once():
    code = """
import signal, torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()
if not (child := os.fork()):
    signal.alarm(100)
    import infini
    os._exit(in_child())
print(os.waitpid(child, 0)[1])
"""
    assert run_python(PRELUDE + code)[0] == "0"


def test_openmp_is_borrowed_where_its_count_is_ours():
    """OpenMP starts its threads for the first region, and a later caller then needs no pool."""
    code = """
import ctypes, threading, infini
ctypes.CDLL("libgomp.so.1")
count = lambda: len(os.listdir("/proc/self/task"))
def second():
    before = count()
    print(is_right(), count() - before > 0, len(helpers()))
is_right()
thread = threading.Thread(target=second)
thread.start(); thread.join()
"""
    expected = "True True 1" if threads.allowed_cpus() > 1 else "True False 0"
    assert run_python(PRELUDE + code, OMP_NUM_THREADS=2)[0] == expected


def test_every_child_has_threads_even_if_it_is_the_first_to_import_us():
    code = """
import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()
for _ in range(4):
    if not (child := os.fork()):
        os._exit(is_right() and len(helpers()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    import infini
"""
    assert run_python(PRELUDE + code, INFINI_OPS_THREADS=3)[0].split() == ["2"] * 4


def test_no_thread_is_made_after_the_first_pair_where_torch_has_more_than_there_are_cpus():
    code = """
import torch
from infini import ops
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(16)
x, seen = torch.ones(64, 2048), []
for _ in range(50):
    torch.add(x, x)
    ops.rms_norm(x, x[0], 1e-6)
    seen.append(frozenset(os.listdir("/proc/self/task")))
print(len(set().union(*seen) - seen[0]))
"""
    assert run_python(PRELUDE + code)[0] == "0"


def test_a_thread_takes_its_helpers_with_it_and_a_fork_finds_none():
    code = """
import threading, time
def settled():
    for _ in range(1000):
        if not helpers(): return 0
        time.sleep(0.01)
for _ in range(2):
    thread = threading.Thread(target=lambda: print(is_right(), len(helpers())))
    thread.start(); thread.join()
    print(settled())
is_right(), in_child()
print(settled())
"""
    assert run_python(PRELUDE + code, INFINI_OPS_THREADS=4)[0].split() == ["True", "3", "0"] * 2 + [
        "0"
    ]


OPENMP = "import ctypes; ctypes.CDLL('libgomp.so.1')"


@pytest.mark.parametrize(
    ("first", "count", "room"),
    [
        ("", 64, 4),
        (OPENMP, None, 2),
        (f"os.environ['OMP_STACKSIZE'] = '256M'; {OPENMP}", None, 100),
    ],
)
def test_threads_that_cannot_be_started_are_done_without(first, count, room):
    code = f"""
{first}
import infini, resource
infini.set_num_threads(1)
infini.ops.add(x, x, out := np.zeros_like(x))
out[:] = 0
infini.set_num_threads({count})
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({room} << 20), resource.RLIM_INFINITY))
infini.ops.add(x, x, out)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print((out == 2 * x).all(), len(helpers()) < 63)
"""
    assert run_python(PRELUDE + code, OMP_NUM_THREADS=2)[0] == "True True"


@pytest.mark.parametrize(("variable", "expected"), [("1,4", 1), ("", None), ("many", None)])
def test_omp_num_threads_holds_without_openmp(variable, expected):
    code = """
        import infini
        print(infini.get_num_threads(), "libgomp" in open("/proc/self/maps").read())
    """
    count = expected or threads.allowed_cpus()
    assert run_python(code, OMP_NUM_THREADS=variable)[0] == f"{count} False"


@pytest.mark.parametrize("binding", ["false", "close"])
@pytest.mark.parametrize("first", ["", OPENMP])
@pytest.mark.parametrize("cpus", [1, 2])
def test_binding_neither_widens_nor_narrows_the_mask(cpus, first, binding):
    mask = sorted(os.sched_getaffinity(0))[:cpus]
    code = f"""
os.sched_setaffinity(0, {mask})
{first}
import infini
is_right()
print(infini.get_num_threads(), all(os.sched_getaffinity(int(h)) == {set(mask)} for h in helpers()))
"""
    expected = f"{min(len(mask), threads.allowed_cpus())} True"
    assert run_python(PRELUDE + code, OMP_NUM_THREADS=8, OMP_PROC_BIND=binding)[0] == expected


@pytest.mark.parametrize("variable", [{"OMP_THREAD_LIMIT": 1}, {"OMP_DYNAMIC": "true"}], ids=str)
def test_every_row_is_computed_by_a_smaller_team(variable):
    code = """
import ctypes; ctypes.CDLL("libgomp.so.1")
from infini import ops
ops.linear(np.ones((300, 200), "f"), np.ones((500, 200), "f"), None, y := np.zeros((300, 500), "f"))
print(is_right(), (y == 200).all())
"""
    variables = {"OMP_NUM_THREADS": 2, **variable}
    assert run_python(PRELUDE + code, INFINI_OPS_THREADS=2, **variables)[0] == "True True"


def test_torch_may_be_imported_after_us_and_shares_the_pool():
    code = """
assert is_right()
import infini, torch
torch.ones(1 << 22).exp()
torch.set_num_threads(1)
assert is_right() and infini.get_num_threads() == torch.get_num_threads() == 1
print(is_right(), len({line.split()[-1] for line in open('/proc/self/maps') if 'libgomp' in line}))
"""
    assert run_python(PRELUDE + code)[0] == "True 1"


def test_threads_make_their_first_calls_together(tmp_path):
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
start = threading.Barrier(4)
print(list(ThreadPoolExecutor(4).map(lambda _: start.wait() < 4 and is_right(), range(4))))
"""
    assert run_python(PRELUDE + code, INFINI_OPS_CACHE_DIR=tmp_path)[0] == str([True] * 4)


def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
import threading, infini
from infini.jit import compiler
compiling, optimised = threading.Event(), compiler._optimised
compiler._optimised = lambda *arguments: (compiling.set(), optimised(*arguments))[1]
threading.Thread(target=infini.ops.silu, args=[x]).start()
compiling.wait()
print(in_child(), is_right())
"""
    assert run_python(PRELUDE + code, INFINI_OPS_CACHE_DIR=tmp_path)[0] == "0 True"


def test_a_pickle_of_the_first_release_finds_the_functions():
    stored = b"cinfini.core.threads\nset_num_threads\n."
    code = f"import pickle; print(pickle.dumps(pickle.loads({stored!r}), 0))"
    assert run_python(code)[0].startswith(r"b'cinfini\nset_num_threads\n")


def test_an_affinity_mask_limits_the_count():
    code = """
        import os, infini
        mask = os.sched_getaffinity(0)
        print(infini.get_num_threads() == min(8, infini.runtime.threads.allowed_cpus()), flush=True)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            os.sched_setaffinity(0, [min(mask)])
            print(infini.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS=8)[0].split() == ["True", "1"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/batch/cpu.cfs_quota_us": "100000", "cpu/batch/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/own/cpu.cfs_quota_us": "300000", "cpu/own/cpu.cfs_period_us": "100000"}, 3),
        ({"batch/cpu.max": "100000 100000", "own/cpu.max": "100000 100000"}, 64),
    ],
)
def test_a_container_limits_the_count(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    groups = "5:cpuset:/batch\n4:memory:/batch\n3:cpu,cpuacct:/own/task\n0::/pod/job"
    for name, text in {**files, "membership": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.allowed_cpus(tmp_path, tmp_path / "membership") == expected


def test_the_callers_floating_point_mode_is_kept_and_does_not_matter():
    tiny = np.full((1, 4), 1e-40, np.float32)
    bits = tiny.view(np.uint32)
    ops.linear(tiny, tiny)
    assert ((tiny + tiny).view(np.uint32) == 2 * bits).all()
    assert torch.set_flush_denormal(True)
    try:
        assert (ops.add(tiny, tiny).view(np.uint32) == 2 * bits).all()
        assert not (tiny + tiny).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
