"""Calling a library's C functions, and the handles of such a library."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import infini
from infini import ops
from infini.backends.linked import c_functions, c_prototypes
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT
from tests.support import accelerators

SLOT = {"implementation_index": TEST_SLOT}
SILU = "plainSilu(float const*, float*, long, void*)"
SHOW = """const char *plainShow(signed char, uint8_t b, short int c, unsigned short, enum Mode e,
    unsigned f, int64_t, size_t h, bool, float, double, float, double, float, double, float, double,
    float, double, int32_t t, int16_t, const char *restrict text);"""
LIMITS = [(-128, 127), (0, 255), (-(2**15), 2**15 - 1), (0, 2**16 - 1), (-(2**31), 2**31 - 1)]
LIMITS += [(0, 2**32 - 1), (-(2**63), 2**63 - 1), (0, 2**64 - 1), (0, 1)]
REST = [*(n + 0.5 for n in range(10)), -7, -8]


@pytest.fixture
def bind(plain):
    def bind(symbol, returns=None, error_text=None):
        return c_functions.bind(plain, c_prototypes.parse_all(symbol, returns, error_text), "silu")

    return bind


@pytest.fixture
def link(plain):
    def link(symbol, operator="silu", platform="cpu", **others):
        where = {"platform": platform, "slot": TEST_SLOT}
        library = infini.Library("plain", path=plain)
        return infini.link(operator, **where, library=library, symbol=symbol, **others)

    return link


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("number", [lambda x: x, lambda x: np.array(x)[()]], ids=["plain", "numpy"])
def test_every_number_arrives_whole(bind, end, number):
    values = [*(limits[end] for limits in LIMITS), *REST]
    assert bind(SHOW)(*map(number, values), "né") == " ".join(map(str, [*values, "né"]))


@pytest.mark.parametrize("place", range(len(LIMITS)))
@pytest.mark.parametrize("end", [0, 1])
def test_an_int_is_never_cut_to_fit(bind, place, end):
    (low, high), values = LIMITS[place], [0] * len(LIMITS)
    values[place] = high + 1 if end else low - 1
    rule = f"needs an int from {low} to {high}, got {values[place]}"
    with pytest.raises(ValueError, match=f"silu: argument {place + 1} of plainShow, .*, {rule}"):
        bind(SHOW)(*values, *REST, "")


@pytest.mark.parametrize(
    ("symbol", "values", "kind", "message"),
    [
        ("float plainHalf(float)", [], TypeError, r"needs 1 arguments \(float\), got 0"),
        ("float plainHalf(float)", ["1"], TypeError, "needs a number that fits a double, got '1'"),
        ("float plainHalf(float)", [np.ones(2)], TypeError, "got a ndarray"),
        ("long plainComplement(long)", [1.0], TypeError, "needs an int, got 1.0"),
        ("long plainComplement(long)", [None], TypeError, "needs an int, got None"),
        ("long plainComplement(long)", [10**5000], ValueError, "got 'a far larger one'"),
        ("void* plainSame(void*)", [-1], ValueError, "needs an int from 0 to"),
        ("void* plainSame(void*)", [0.5], TypeError, "needs a tensor, an address, a ctypes"),
        ("void* plainSame(void*)", [[1]], TypeError, "needs a tensor, an address, a ctypes"),
        ("void* plainSame(int*)", ["a"], TypeError, "needs a tensor, an address, a list, a"),
        ("void* plainSame(int*)", [[2**31]], ValueError, "in each item, needs an int from"),
        ("void* plainSame(handle_t*)", [ctypes.c_void_p()], TypeError, "declare it `out void"),
        ("void* plainSame(long*)", [ctypes.c_int()], TypeError, "needs a c_long, got c_int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument(bind, symbol, values, kind, message):
    with pytest.raises(kind, match=f"silu: .*{message}"):
        bind(symbol)(*values)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    ("pointer", "accepted"),
    [
        ("float*", ["float32"]),
        ("double const*", ["float64"]),
        ("int*", ["int32"]),
        ("uint16_t*", ["float16", "int16"]),
        ("void**", ["int64"]),
        ("int8_t*", ["int8"]),
        *((name, None) for name in ("void*", "char*", "struct Half*", "half*")),
    ],
)
def test_a_pointer_takes_tensors_of_its_type(bind, library, pointer, accepted):
    same = bind(f"void* plainSame({pointer})")
    for name in ["float16", "float32", "float64", "int8", "int16", "int32", "int64"] * 2:
        tensor = library.ones(3, dtype=getattr(library, name))[1:]
        if accepted is None or name in accepted:
            assert same(tensor) == np.asarray(tensor).ctypes.data
        else:
            with pytest.raises(TypeError, match=f"argument 1 of .* cannot point to {name}; "):
                same(tensor)


def test_what_else_a_pointer_takes(bind):
    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_int))

    same, real, pair = bind("void* plainSame(void*)"), ctypes.c_float(), Pair()
    addresses = [None, 5, 2**64 - 1, np.uint64(6), ctypes.c_void_p(7)]
    assert list(map(same, addresses)) == [0, 5, 2**64 - 1, 6, 7]
    assert same(real) == same(ctypes.byref(real)) == same(ctypes.pointer(real))
    assert [same(real), same(pair)] == [ctypes.addressof(real), ctypes.addressof(pair)]
    handle = ctypes.c_void_p()
    bind("status plainCreate(void**)")(handle)
    assert handle.value
    twice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda value: 2 * value)
    assert bind("int plainApply(void*, int)")(twice, 21) == 42


def test_lists_become_arrays(bind):
    total = bind("int64_t plainSum(const int64_t values[], int)")
    assert (total(torch.Size([2**40, 3]), 2), total([], 0)) == (2**40 + 3, 0)
    rows = [np.full(1, 0.5, np.float32), torch.full((1,), 2.0)]
    assert bind("float plainFirsts(const float* const*)")(rows) == 2.5
    assert bind("int plainLengths(char const**)")(["é" * 300, b"abc"]) == 603


def test_results_and_out_parameters(bind):
    assert bind("plainHalf(float)", "float")(3) == 1.5
    assert bind("plainComplement(uint64_t)", "unsigned long long")(1) == 2**64 - 2
    assert bind("plainComplement(long)", "void")(1) is None
    assert bind("plainError(int)", "char const*")(0) is None
    divide = "plainDivide(out int*, int, int, out double*, out char const**, out void**)"
    assert bind(divide, "status")(7, 2) == (3, 3.5, "inexact", 0)
    assert bind(divide, "int")(7, 0) == (3, 0, 0.0, None, 0)


@pytest.mark.parametrize(
    ("error_text", "status", "ending"),
    [
        (None, -2, "-2"),
        ("plainError(int)", 3, "3: the chip is \ufffd hot"),
        ("const char* plainError(unsigned status)", -4, "-4"),
        ("plainLastError(void)", 5, "5: it went wrong"),
    ],
)
def test_a_status_becomes_an_exception(link, error_text, status, ending):
    @link(SILU, returns="status", error_text=error_text)
    def silu(function, input, out):
        function(input, out, 1, status % 2**32)

    with pytest.raises(RuntimeError, match=f"^silu: plainSilu failed with status {ending}$"):
        ops.silu(np.ones(1, np.float32), **SLOT)


def test_a_wrong_use_of_the_namespace_lists_the_functions(bind):
    functions = bind(["plainHasGil()", "plainUse(void*)"], "int")
    with pytest.raises(AttributeError, match=r"silu: .* plainHasGil, plainUse, and not plainUs$"):
        functions.plainUs(None)
    with pytest.raises(TypeError, match="plainUse, so call each by its name"):
        functions(None)


def test_the_gil_is_released(bind):
    assert bind("int plainHasGil()")() == 0


def test_a_c_provider_needs_no_torch_and_no_compiler(plain):
    program = f"""if True:
    import sys, numpy as np, infini
    library = infini.Library("plain", path={str(plain)!r})
    @infini.link("silu", platform="cpu", slot=20, library=library, symbol={SILU!r}, returns="int")
    def silu(function, input, out, stream):
        print(function(input, out, input.size, stream))
    x = np.array([[0, 9], [100, 9]], np.float32)[:, 0]
    print(infini.ops.silu(x, stream=7, implementation_index=20).tolist())
    print(sys.modules.get("torch"), "llvmlite" in sys.modules)"""
    for start in ("", support.processes.WITHOUT_TORCH):
        output, _ = support.run_python(start + program, CXX="absent++", PATH="")
        assert output.splitlines() == ["7", "[0.0, 100.0]", "None False"]


@pytest.fixture
def with_handles(link):
    """Links two operators that share handles. Returns the handles that they were given."""
    seen = []

    def create(plain, device):
        return plain.plainCreate(), str(device)

    def declare(platform="cpu"):
        symbols = ["plainCreate(out void**)", "plainUse(void*)"]
        for operator in ("silu", "relu"):

            @link(symbols, operator, platform, returns="status", handle=create)
            def adapter(plain, handle, stream):
                plain.plainUse(handle[0])
                seen.append((*handle, stream))

        return seen

    return declare


def test_threads_take_turns_with_the_one_handle(with_handles):
    seen, x = with_handles(), np.ones(2, np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda function: function(x, **SLOT), [ops.silu, ops.relu] * 20))
    assert seen == [(seen[0][0], "cpu", 0)] * 40


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_handle(with_handles):
    seen, x = with_handles(), np.ones(2, np.float32)
    ops.silu(x, **SLOT)
    if not (child := os.fork()):
        try:
            ops.silu(x, **SLOT)
        finally:
            os._exit(seen[-1][0] - seen[0][0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_each_device_has_a_handle_and_the_adapter_gets_the_raw_stream(with_handles):
    seen = with_handles("nvidia")
    with accelerators.installed("nvidia") as plugin:
        for number, stream in ((0, None), (1, 40), (0, 50), (1, 0)):
            x, y = (accelerators.OnDevice(np.ones(2, np.float32), "cuda", number) for _ in "xy")
            with plugin.stream(plugin.ExternalStream(30, number)):
                ops.silu(x, y, stream=stream, **SLOT)
    first = seen[0][0]
    handles = [(first, "cuda:0"), (first + 1, "cuda:1")] * 2
    assert seen == [(*each, stream) for each, stream in zip(handles, (30, 40, 50, 0), strict=True)]


def test_a_handle_that_cannot_be_made_is_tried_again():
    attempts = [ZeroDivisionError, "made"]

    def create():
        if (attempt := attempts.pop(0)) is ZeroDivisionError:
            raise attempt
        return attempt

    @infini.link("silu", platform="cpu", slot=TEST_SLOT, handle=create)
    def silu(handle, out):
        out[...] = len(handle)

    with pytest.raises(ZeroDivisionError):
        ops.silu(np.ones(1), **SLOT)
    assert ops.silu(np.ones(1), **SLOT) == ops.silu(np.ones(1), **SLOT) == 4
