"""`infini.Library`, `infini.link` and the entry point."""

import json

import pytest

import infini
from infini.backends import REGISTRY
from infini.backends.linked import providers
from infini.core.platforms import PLATFORMS
from tests.backends.linked import support

pytestmark = pytest.mark.xdist_group("linked")
LIBRARY = infini.Library("mine", distribution="mine", glob="mine/*.so")
GOOD = {"platform": "cpu", "slot": 17, "library": LIBRARY, "symbol": "f(int)", "returns": "void"}
SCHEMA = {"symbol": None, "returns": None, "schema": "a::f() -> ()", "dispatch_key": "CPU"}


def adapter(function, input, out):
    pass


@pytest.mark.parametrize("glob", ["/usr/lib/a.so", "../a.so", "a/../../b.so", "**/a.so", "a/", " "])
def test_a_glob_stays_inside_its_distribution(glob):
    with pytest.raises(ValueError, match="Library: `glob` needs"):
        infini.Library("mine", distribution="mine", glob=glob)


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
        ("cpu", "silu", 16),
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
