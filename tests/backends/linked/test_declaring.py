"""`infini.Library`, `infini.link` and the entry point."""

import json

import pytest

import infini
from infini.backends import REGISTRY
from infini.backends.linked import providers
from infini.core.platforms import PLATFORMS
from tests.backends.linked import support

LIBRARY = infini.Library("mine", distribution="mine", glob="mine/*.so")
GOOD = {"platform": "cpu", "slot": 17, "library": LIBRARY, "symbol": "f(int)", "returns": "void"}
SCHEMA = {"symbol": None, "returns": None, "schema": "a::f() -> ()", "dispatch_key": "CPU"}
C = {"library": infini.Library("sdk", path="/opt/sdk/libsdk.so")}
PYTHON = {"library": None, "symbol": None, "returns": None}


def adapter(function, input, out):
    pass


@pytest.mark.parametrize("glob", ["/usr/lib/a.so", "../a.so", "a/../../b.so", "**/a.so", "a/", " "])
def test_a_glob_stays_inside_its_distribution(glob):
    with pytest.raises(ValueError, match="Library: `glob` needs"):
        infini.Library("mine", distribution="mine", glob=glob)


@pytest.mark.parametrize(
    ("place", "kind", "message"),
    [
        ({}, TypeError, "needs either `path`, or `distribution` and `glob`"),
        ({"distribution": "mine"}, TypeError, "`glob` needs a str that is not empty, got None"),
        ({"path": "a.so", "glob": "a.so"}, TypeError, "`glob` does not go with `path`"),
        *(
            ({"path": bad}, TypeError, "`path` needs a str, a Path or")
            for bad in (1, b"a", [], [1])
        ),
        *(({"path": bad}, ValueError, "`path` needs the name of a file") for bad in ("", "/opt/")),
        *(({"path": bad}, ValueError, "`path` needs the name of a") for bad in ("/**/a", "a\0")),
        ({"path": "liba*.so"}, ValueError, "`path` needs a folder if it has a"),
    ],
)
def test_a_wrong_library(place, kind, message):
    with pytest.raises(kind, match=f"Library: {message}"):
        infini.Library("mine", **place)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"operator": "sillu"}, ValueError, "no operator 'sillu'; did you mean 'silu'"),
        ({"platform": "mlu"}, ValueError, "`platform` needs one of cpu, .*cambricon"),
        ({"slot": 8}, ValueError, "`slot` needs an int from 16 to 31, got 8"),
        ({"slot": 32}, ValueError, "got 32"),
        ({"slot": 16.0}, TypeError, "got 16.0"),
        ({"library": "mine"}, TypeError, "`library` needs an infini.Library"),
        ({"symbol": None}, TypeError, "exactly one of `symbol` and `schema`"),
        ({"schema": "a::f() -> ()"}, TypeError, "exactly one of"),
        ({"symbol": "_Z1fi"}, ValueError, "`symbol` needs a demangled function"),
        ({"symbol": "f(void (*)(int))"}, ValueError, "without function pointers"),
        ({"symbol": "f(at::Tensor&&)"}, ValueError, "rvalue references"),
        ({"returns": None}, TypeError, "`returns` needs a str"),
        ({"dispatch_key": "CPU"}, TypeError, "`dispatch_key` does not go with `symbol`"),
        ({**SCHEMA, "dispatch_key": None}, TypeError, "`dispatch_key` needs a str"),
        ({**SCHEMA, "headers": ["a.h"]}, TypeError, "`headers` does not go with `schema`"),
        ({"headers": "a.h"}, TypeError, "`headers` needs a list of str"),
        ({"strided": ["inputs"]}, ValueError, "not a tensor of silu; did you mean 'input'"),
        ({"declines": lambda weight: None}, ValueError, "`declines` names `weight`"),
        ({"declines": ...}, TypeError, "`declines` needs to be a Python function, got Ellipsis"),
        ({"any_strides": ["x"]}, ValueError, "`any_strides` names `x`, .* may name input, out"),
        ({"library": None}, TypeError, "`symbol` needs a `library`"),
        ({**PYTHON, "returns": "int"}, TypeError, "`returns` needs a `library`"),
        ({"tensors": "jax"}, ValueError, "`tensors` needs 'torch', 'numpy' or None, got 'jax'"),
        ({"tensors": "numpy", "platform": "moore"}, ValueError, "'torch' or None on moore"),
        ({**SCHEMA, "tensors": "numpy"}, ValueError, "'torch' or None with a `schema`"),
        ({"handle": lambda: None}, TypeError, "`handle` needs a first parameter"),
        ({"handle": lambda f, stream: None}, ValueError, "names `stream`, which is not `device`"),
        ({**C, "symbol": "f"}, ValueError, "`symbol` needs a C function such as"),
        ({**C, "symbol": "f(handle_t h)"}, ValueError, r"'handle_t h': .* `void\*` for a handle"),
        ({**C, "symbol": "f(long double)"}, ValueError, "in place of 'long double'"),
        ({**C, "symbol": "f(unsigned __int64)"}, ValueError, "in place of 'unsigned __int64'"),
        ({**C, "symbol": "f(out int sizes[8])"}, ValueError, "one value after `out`; for an array"),
        ({**C, "symbol": "f(struct Size s)"}, ValueError, "in place of 'struct Size s'"),
        ({**C, "symbol": "f(int, ...)"}, ValueError, "in place of '...'"),
        ({**C, "symbol": "f(int,)"}, ValueError, "in place of ''"),
        ({**C, "symbol": "f(out handle_t*)"}, ValueError, r"`out void\*\*` for a handle"),
        ({**C, "symbol": "f(out int)"}, ValueError, "a pointer to a known type after `out`"),
        ({**C, "symbol": f"f({'int,' * 200}int)"}, ValueError, "at most 127 parameters"),
        ({**C, "returns": "acmeStatus_t"}, ValueError, "'acmeStatus_t', such as `status`"),
        ({"symbol": []}, TypeError, "`symbol` needs a str"),
        ({"symbol": ["f(int)", "f(long)"]}, ValueError, "each function once, got f twice"),
        ({"symbol": ["a::f(int)"]}, ValueError, "`symbol` needs a C type in place of 'a : :'"),
        ({"symbol": ["f(int)"], "headers": ["a.h"]}, TypeError, "`headers` does not go with C"),
        ({"error_text": "why(int)"}, TypeError, "`error_text` needs a function with a status"),
        ({"returns": "status", "error_text": "why"}, ValueError, "`error_text` needs a C function"),
        ({"returns": "status", "error_text": "why(float)"}, ValueError, "takes an int or nothing"),
    ],
)
def test_a_wrong_declaration(changes, kind, message):
    with pytest.raises(kind, match=message):
        infini.link(**{"operator": "silu", **GOOD, **changes})


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda f, output: None, ValueError, "names `output`, which is not a parameter of silu"),
        (lambda f, **arguments: None, TypeError, "named positional parameters only"),
        (lambda: None, TypeError, "needs a first parameter"),
        (print, TypeError, "needs to be a Python function"),
    ],
)
def test_a_wrong_adapter(function, kind, message):
    with pytest.raises(kind, match=message):
        infini.link("silu", **GOOD)(function)


@pytest.mark.parametrize(
    ("others", "function", "kind", "message"),
    [
        ({}, adapter, ValueError, "names `function`, which is not a parameter of silu"),
        ({**GOOD, **C}, lambda input, out: None, TypeError, "function, .* got `input` first"),
        ({}, lambda input: input, TypeError, "to name what it writes, such as `out`"),
        ({}, lambda out: (yield), TypeError, "no `async` or `yield`"),
        ({}, lambda out, handle: None, TypeError, "so `handle` needs a function, got None"),
        ({"handle": lambda: 1}, lambda out: None, TypeError, "needs a parameter of that name"),
    ],
)
def test_an_adapter_that_does_not_suit_its_declaration(others, function, kind, message):
    with pytest.raises(kind, match=message):
        infini.link("silu", **{"platform": "cpu", "slot": 17, **others})(function)


def test_a_slot_has_one_provider():
    assert infini.link("silu", **GOOD)(adapter) is adapter
    with pytest.raises(ValueError, match="slot 17 of silu on cpu is already in use, by f"):
        infini.link("silu", **GOOD)(adapter)


def test_a_shipped_provider_gives_way_until_it_has_been_called(monkeypatch):
    theirs = support.shipped("silu", "cpu")
    monkeypatch.setattr(providers, "CALLED", {theirs})
    with pytest.raises(ValueError, match="already in use, by at::cpu::silu_out"):
        infini.link("silu", **{**GOOD, "slot": 16})(adapter)
    providers.CALLED.clear()
    infini.link("silu", **{**GOOD, "slot": 16})(adapter)
    providers.add(theirs)
    assert providers.PROVIDERS["silu", "cpu", 16].adapter is adapter


def test_the_shipped_providers():
    places = {(p.platform, p.operator, p.slot) for p in providers.declared() if p.is_shipped}
    nvidia = (
        "awq_marlin_repack gptq_marlin_repack moe_wna16_marlin_gemm flash_attn_with_kvcache "
        "flash_attn_varlen_func get_cutlass_moe_mm_data grouped_topk moe_wna16_gemm topk_sigmoid "
        "topk_softmax"
    )
    assert places == {
        *(("cpu", name, 16) for name in ("silu", "gemm", "matmul", "linear")),
        *(("nvidia", name, 16) for name in nvidia.split()),
        *(
            (platform, name, 16)
            for platform in ("cambricon", "metax", "moore")
            for name in ("rms_norm", "silu_and_mul")
        ),
    }


def test_declared_slots_include_those_whose_library_is_absent():
    contract, nvidia = REGISTRY.contract("moe_wna16_marlin_gemm"), PLATFORMS["nvidia"]
    assert REGISTRY.declared_slots(contract, nvidia) == [16]
    assert REGISTRY.declared_slots(contract, PLATFORMS["amd"]) == []


def test_importing_and_declaring_load_nothing():
    program = """if True:
    import sys, infini.ops
    infini.ops.silu
    assert "infini.backends.linked.providers" not in sys.modules
    assert {"Library", "link"} <= set(dir(infini))
    library = infini.Library("a", distribution="a", glob="a.so")
    infini.link("silu", platform="cpu", slot=17, library=library, symbol="f()", returns="void")(
        lambda function: None
    )
    infini.ops.relu
    print(*sys.modules)"""
    loaded = set(support.run_python(program)[0].split())
    unwanted = {"torch", "elftools", "infini.backends.linked.shipped"}
    assert not loaded & {*unwanted, "infini.backends.linked.location"}


def test_without_torch_one_of_atens_operators_does_not_stop_a_module():
    program = """if True:
    import numpy as np, infini
    for name in ("sin", "relu"):
        infini.link(name, platform="cpu", slot=20)(lambda out: out.fill(20))
    print(infini.ops.relu(np.ones(1), implementation_index=20), hasattr(infini.ops, "sin"))"""
    assert support.run_python(support.processes.WITHOUT_TORCH + program)[0] == "[20.] False"


def test_a_package_with_malformed_entry_points_costs_a_warning(site):
    support.install(site, "bad", **{"entry_points.txt": "[infini.providers]\nno equals sign\n"})
    program = "import numpy, infini; infini.prefer(21); print(infini.ops.relu(numpy.ones(1)))"
    output, errors = support.run_python(program)
    assert (output, errors.count("cannot load the entry points")) == ("[1.]", 1)


def test_a_fork_waits_for_a_thread_that_loads_providers(site):
    (site / "slow.py").write_text("""if True:
    import time, __main__, infini
    __main__.started.set()
    time.sleep(0.3)
    infini.link("relu", platform="cpu", slot=20)(lambda out: out.fill(20))""")
    support.install(site, "slow", **{"entry_points.txt": "[infini.providers]\nslow = slow\n"})
    program = """if True:
    import os, signal, threading, numpy as np, infini
    started, relu = threading.Event(), infini.ops.relu
    threading.Thread(target=lambda: relu(np.ones(1), implementation_index=20)).start()
    started.wait()
    if not os.fork():
        signal.alarm(60)
        os._exit(int(relu(np.ones(2), implementation_index=20)[0]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert support.run_python(program)[0] == "20"


def test_entry_points_add_providers_even_while_the_selection_is_checked(site, tmp_path):
    (site / "my_providers.py").write_text("""if True:
    import infini
    TORCH = infini.Library("torch", distribution="torch", glob="torch/lib/libtorch_cpu.so")
    symbol = "at::cpu::silu_out(at::Tensor&, at::Tensor const&)"
    where = {"platform": "cpu", "slot": 21, "library": TORCH}
    infini.link("silu", **where, symbol=symbol, returns="at::Tensor&")(
        lambda function, input, out: function(out, input)
    )""")
    points = "[infini.providers]\nbroken = no_such_module\nmine = my_providers\n"
    support.install(site, "mine", **{"entry_points.txt": points})
    selection = tmp_path / "ops.json"
    selection.write_text(json.dumps({"silu": {"implementations": [21]}}))
    program = """if True:
    import torch, infini.ops as ops
    print(ops.Silu.active_implementation_indices("cpu"), ops.silu(torch.tensor(100.0)))"""
    output, errors = support.run_python(program, INFINI_OPS_OPS=str(selection))
    assert output == "[21] tensor(100.)"
    assert "the providers of `broken = no_such_module` are left out" in errors
