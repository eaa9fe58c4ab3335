"""A Python program that reaches the operators only through plugin.c. See test_plugins.py."""

import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time

import numpy as np

from tests.support import c_interface as c

RELEASING, HOLDING = ctypes.CDLL(sys.argv[1]), ctypes.PyDLL(sys.argv[1])


def call(name, *arguments, library=RELEASING, waits=False, **options):
    c.call(name, *arguments, **options, through=lambda *given: library.call(*given, waits))


def call_in_deadlock(name, *arguments, **options):
    """Another thread has the GIL, and waits for the mutex, for the whole of the call."""
    rival = threading.Thread(target=lambda: (RELEASING.wait_for_call(), HOLDING.free_tensor()))
    rival.start()
    try:
        call(name, *arguments, **options, waits=True)
    finally:
        rival.join()


def check_square(how, size=4, **options):
    x, out = np.arange(size, dtype="f4"), np.empty(size, "f4")
    how("mul", x, x, out, **options)
    assert np.array_equal(out, x * x)


def refusal(how, *arguments):
    try:
        how(*arguments)
    except Exception as error:
        return type(error), str(error)
    raise AssertionError("the call was accepted")


def garbage():
    class Tensor:
        def __del__(self):
            HOLDING.free_tensor()

    def call_with_garbage(library, *given):
        gc.collect(0)
        tensor = Tensor()
        tensor.cycle = tensor
        del tensor
        return library.call(*given, False)

    gc.set_threshold(30)
    for size, library in enumerate((RELEASING, HOLDING) * 2, 1):
        through = functools.partial(call_with_garbage, library)
        check_square(c.call, size, through=through, slot=8 * (size > 2))
        assert gc.isenabled()
    gc.disable()
    check_square(call, 9)
    assert not gc.isenabled()


def deadlock():
    check_square(call_in_deadlock, slot=0)

    import infini
    from infini import ops

    def normal(*shape):
        return np.random.default_rng(0).normal(size=shape).astype("f4")

    heads, packed = normal(1, 2, 9, 32), infini.quantize(normal(32, 64), "q4_0")
    for name, *inputs in [
        ("silu", normal(3, 37)),
        ("add", normal(3, 37), normal(37), 0.5),
        ("rms_norm", normal(3, 37), normal(37), 1e-5),
        ("linear", normal(70, 200), normal(90, 200), None),
        ("linear", normal(1, 200), normal(90, 200), None),
        ("quantized_linear", normal(20, 64), packed, None),
        ("scaled_dot_product_attention", heads, heads, heads),
        ("embedding", np.array([2, 0]), normal(3, 37)),
    ]:
        expected = getattr(ops, name)(*inputs)  # Its plan allocates, so C cannot use it.
        out = np.full_like(expected, np.nan)
        call_in_deadlock(name, *inputs, out)
        assert np.array_equal(out, expected), name
    wrong = "silu", normal(3), normal(4)
    assert refusal(call_in_deadlock, *wrong) == refusal(call, *wrong)
    kind, message = refusal(call_in_deadlock, "embedding", np.array([2, 3]), normal(3, 37), out)
    assert (kind, message[:10]) == (IndexError, "embedding:")
    assert np.array_equal(out, expected)

    # That was the standby planner's plan, which a clear drops too.
    c.check(c.LIBRARY.infini_ops_clear_cache(c.find("embedding")))
    here = functools.partial(call, library=HOLDING)
    assert "needs" in refusal(here, "embedding", np.array([2, 3]), normal(3, 37), out)[1]

    def free_tensors():
        while not is_done:
            HOLDING.free_tensor()

    is_done, rival = False, threading.Thread(target=free_tensors)
    rival.start()
    try:
        for size in range(1, 40):
            check_square(call, size)
    finally:
        is_done = True
        rival.join()

    if not (child := os.fork()):
        check_square(call, 50)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def preferences():
    """The standby planner's plans of slot 0 last only while that is asked first."""
    x, out = np.full(4, -1, "f4"), np.ones(4, "f4")

    def relu(how, **options):
        how("relu", x, out, **options)
        return out[0]

    assert relu(call_in_deadlock) == 0

    import infini

    infini.prefer(20)
    assert relu(call_in_deadlock) == 0
    infini.link("relu", platform="cpu", slot=20)(lambda out: out.fill(20))
    assert relu(call) == 20
    infini.prefer()
    infini.prefer(20, operators=["relu"])
    assert (relu(call), relu(call), relu(call_in_deadlock, slot=0)) == (20, 20, 0)
    check_square(call_in_deadlock)

    # However long Python takes over a plan, slot 0 does not step in.
    slowly = lambda: time.sleep(0.3)  # noqa: E731
    infini.link("relu", platform="cpu", slot=21, declines=slowly)(lambda out: out.fill(21))
    infini.prefer(21, operators=["relu"])
    assert (relu(call), c.prepare("relu", x, out)) == (21, 21)
    infini.prefer()
    assert relu(call_in_deadlock) == 0


def held_gil():
    """The thread that has the GIL waits for another's many misses."""
    before = HOLDING.count_threads()
    os.close(0)
    assert HOLDING.square_on_a_thread(60) == 0
    assert HOLDING.count_threads() <= before + 2
    assert "infini" not in sys.modules


def torch_threads():
    """A thread that torch has not seen follows its count all the same."""
    import torch

    torch.set_num_threads(1)
    check_square(call, 1 << 20, library=HOLDING)
    before, after = HOLDING.count_threads(), []
    work = lambda: (check_square(call, 1 << 20), after.append(HOLDING.count_threads()))  # noqa: E731
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert after[0] <= before + 1


def known_plan():
    check_square(call, library=HOLDING)
    check_square(call_in_deadlock)
    assert refusal(os.waitpid, -1, os.WNOHANG)[0] is ChildProcessError  # No standby was needed.


def interrupt():
    from infini.cpp import answers

    class Interrupted:
        mul = property(lambda _: signal.raise_signal(signal.SIGINT))

    answers.ops = Interrupted()
    signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    refusal(functools.partial(check_square, call, library=HOLDING))
    sys.exit("the handler's exception was lost")


def shutdown():
    class Last:
        def __init__(self):
            self.x, self.kept, self.write = np.full(7, 3, "f4"), [], os.write
            given = c.values([self.x] * 3, self.kept)
            self.call = RELEASING.call, c.find("mul"), given, ctypes.c_size_t(3), None, False

        def __del__(self):
            status = self.call[0](*self.call[1:])
            self.write(1, f"{status} {self.x.item(0)}".encode())

    check_square(call)
    sys.modules["last"] = Last()


def no_package():
    sys.modules["infini"] = None
    check_square(call)
    kind, message = refusal(functools.partial(check_square, call, slot=8))
    assert (kind, message[:35]) == (ImportError, "mul: Python cannot import `infini`:")
    del sys.modules["infini"]
    check_square(call, 5)
    assert "infini" in sys.modules


assert "infini" not in sys.modules
globals()[sys.argv[2]]()
