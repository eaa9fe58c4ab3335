"""Why a provider is inactive. Nothing here compiles glue."""

import json
import re
import shutil
import sys

import pytest
import torch

import infini
from infini import backends, cli, ops
from infini.backends import REGISTRY
from infini.backends.linked import glue, providers, resolution, schemas, toolchain
from infini.core.platforms import CPU
from infini.dispatch.registry import Registry
from infini.dispatch.selection import Selection
from tests.backends.linked import support
from tests.backends.linked.support import TEST_SLOT, compile_cpp, install, reason

pytestmark = pytest.mark.usefixtures("nothing_compiled")
SCALE = "vendor::scale(at::Tensor&, double)"
SOURCE = """
namespace at { class Tensor; }
template <class T> struct Box {};
namespace vendor {
void scale(at::Tensor&, double) {}
__attribute__((weak)) void weak_scale(at::Tensor&) {}
__attribute__((visibility("hidden"))) void hidden() {}
__attribute__((abi_tag("cxx11"))) void tagged(int) {}
void nested(Box<Box<int>>) {}
void imported();
void user() { imported(); }
}
extern "C" { int datum; }
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return compile_cpp(
        tmp_path_factory.mktemp("small") / "small.so", SOURCE, "-shared"
    ).read_bytes()


def declare(glob="kernels*.so", symbol=SCALE, operator="mul", **others):
    library = infini.Library("small", distribution="small", glob=glob)
    others = others or {"symbol": symbol, "returns": "void"}
    infini.link(operator, platform="cpu", slot=TEST_SLOT, library=library, **others)(lambda f: None)
    return resolution.resolve(providers.PROVIDERS[operator, "cpu", TEST_SLOT])


def put(code, *files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(code)


@pytest.fixture
def small(site, code):
    install(site, "small")
    put(code, site / "kernels.so")
    return site / "kernels.so"


def test_a_wheel_with_an_empty_record(small):
    assert declare()[:2] == (small, None)
    assert TEST_SLOT in ops.Mul.active_implementation_indices("cpu")


def test_an_absent_distribution_is_not_listed_and_cannot_be_called():
    assert declare()[:2] == (None, "the distribution 'small' is not installed")
    assert TEST_SLOT not in ops.Mul.active_implementation_indices("cpu")
    why = rf"got {TEST_SLOT}; slot {TEST_SLOT} \(small\) is inactive: the distribution 'small'"
    with pytest.raises(ValueError, match=f"`implementation_index` needs one of .* {why}"):
        ops.mul(torch.ones(1), torch.ones(1), implementation_index=TEST_SLOT)


def test_a_selection_of_an_inactive_slot_gives_the_reason(tmp_path):
    declare()
    (path := tmp_path / "ops.json").write_text(json.dumps({"mul": {"implementations": [0, 30]}}))
    with pytest.raises(ValueError, match=r"no slot 30 .* inactive: the distribution 'small' is"):
        Registry(backends.load, Selection(str(path))).validate_selection()


def test_a_star_stays_within_one_folder(site, code):
    install(site, "small")
    put(code, site / "kernels" / "kernels.so")
    assert declare().reason == f"no file matches kernels*.so in {site}"


@pytest.mark.parametrize("record", ["", "kernels_a.so,,\nkernels_b.so,,\n"])
def test_several_matches_are_listed(site, code, record):
    install(site, "small", RECORD=record)
    put(code, first := site / "kernels_a.so", second := site / "kernels_b.so")
    assert declare().reason == f"several files match kernels*.so: {first}, {second}"


def test_the_record_tells_its_own_file_from_a_stray_one(site, code):
    install(site, "small", RECORD="kernels_b.so,,\n")
    put(code, site / "kernels_a.so", site / "kernels_b.so")
    assert declare()[:2] == (site / "kernels_b.so", None)


def test_links_to_one_file_are_one_match(small):
    small.with_name("kernels_link.so").symlink_to(small)
    assert declare()[:2] == (small, None)


def test_a_link_out_of_the_distribution_is_dropped(site, code):
    install(site, "small")
    put(code, outside := site.parent / "outside.so")
    (site / "kernels.so").symlink_to(outside)
    assert declare().reason.endswith(f"a link to {outside} leads outside")


@pytest.mark.parametrize("is_editable", [True, False])
def test_an_editable_project_is_searched(site, code, is_editable):
    project = site.parent / "my project"
    origin = {"url": project.as_uri(), "dir_info": {"editable": is_editable}}
    install(site, "small", **{"direct_url.json": json.dumps(origin)})
    put(code, project / "build" / "kernels.so")
    assert declare("build/*.so").file == (project / "build/kernels.so" if is_editable else None)


@pytest.mark.parametrize("text", ["{", "[]", '{"url": 1, "dir_info": {"editable": true}}'])
def test_a_broken_direct_url_is_ignored(small, text):
    (small.parent / "small-1.0.dist-info/direct_url.json").write_text(text)
    assert declare()[:2] == (small, None)


@pytest.mark.parametrize("length", [0, 10, 200, -700])
def test_a_truncated_file(small, code, length):
    small.write_bytes(code[:length])
    assert "cannot be read as a shared object" in declare().reason


@pytest.mark.parametrize(
    "symbol",
    [
        "vendor::weak_scale(at::Tensor&)",
        "vendor::tagged[abi:cxx11](int)",
        "vendor::nested(Box<Box<int> >)",
        "vendor::nested(Box<Box<int>>)",
    ],
)
def test_symbols_that_are_found(small, symbol, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which(toolchain.compiler()[0]))
    monkeypatch.setenv("PATH", "")  # No `readelf`, `nm` or `c++filt`.
    assert declare(symbol=symbol).reason is None


@pytest.mark.parametrize(
    ("symbol", "nearest"),
    [
        ("vendor::scale(at::Tensor&, float)", SCALE),
        ("scale(at::Tensor&, double)", SCALE),
        ("vendor::scael(at::Tensor&, double)", SCALE),
        ("vendor::tagged(int)", "vendor::tagged[abi:cxx11](int)"),
        ("vendor::hidden()", None),
        ("vendor::imported()", None),
        ("datum()", None),
    ],
)
def test_a_missing_symbol_names_the_nearest(small, symbol, nearest):
    missing, _, hint = declare(symbol=symbol).reason.partition("; the nearest are: ")
    assert missing == f"kernels.so does not export {symbol}"
    assert hint.split("; ")[0] == (nearest or "")


@pytest.mark.parametrize("abi", [0, 1])
def test_the_abi_must_be_torchs(site, abi):
    source = """#include <string>
    namespace c10 { void fail(const std::string&); }
    void scale() { c10::fail("why"); }"""
    install(site, "small")
    compile_cpp(site / "kernels.so", source, "-shared", f"-D_GLIBCXX_USE_CXX11_ABI={abi}")
    differs = f"the C++ ABI differs: kernels.so was built with _GLIBCXX_USE_CXX11_ABI={abi}, "
    expected = (
        None if abi == torch.compiled_with_cxx11_abi() else f"{differs}and torch with {1 - abi}"
    )
    assert declare(symbol="scale()").reason == expected


def test_no_compiler(small, monkeypatch):
    monkeypatch.setenv("CXX", "absent++ -m64")
    assert declare().reason.startswith("there is no C++ compiler: absent++ is not found")


@pytest.mark.parametrize("variable", ["CXX", "CXXFLAGS"])
def test_a_variable_with_an_open_quote(small, monkeypatch, variable):
    monkeypatch.setenv(variable, "c++ '")
    assert declare().reason.startswith(f"{variable} cannot be split into words")


def test_no_torch_headers(small, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "_TORCH", tmp_path)
    assert declare().reason == f"torch is installed without its C++ headers, in {tmp_path}"


def test_no_pyelftools(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "elftools.elf.elffile", None)
    assert declare().reason == "reading a library needs the package pyelftools"


def test_listing_and_lower_slots_compile_nothing(monkeypatch):
    monkeypatch.setattr(glue.Glue, "load", None)
    assert ops.Silu.active_implementation_indices("cpu") == [0, 8, 16]
    assert "silu" in dir(ops)
    monkeypatch.setattr(resolution, "resolve", None)
    for slot in (None, 0, 8):
        assert ops.silu(torch.zeros(1), implementation_index=slot) == 0


@pytest.mark.parametrize("lacking", ["compiler", "pyelftools"])
def test_the_example_is_only_absent_from_a_machine_that_cannot_link(lacking, monkeypatch, capsys):
    if lacking == "compiler":
        monkeypatch.setenv("CXX", "absent++")
    else:
        monkeypatch.setitem(sys.modules, "elftools.elf.elffile", None)
    resolution.resolve.cache_clear()
    resolution._symbols.cache_clear()
    assert ops.Silu.active_implementation_indices("cpu") == [0, 8]
    assert cli.main(["info"]) == cli.main(["check", "silu"]) == 0
    assert "torch_cpu" not in capsys.readouterr().out
    with pytest.raises(ValueError, match=rf"slot 16 \(torch_cpu\) is inactive: .*{lacking}"):
        ops.silu(torch.ones(1), implementation_index=16)


def test_a_deselected_provider_is_not_resolved(monkeypatch):
    monkeypatch.setattr(REGISTRY._selection, "has_slot", lambda name, slot: slot != 16)
    monkeypatch.setattr(resolution, "resolve", None)
    assert REGISTRY.slots(REGISTRY.contract("silu"), CPU) == [0, 8]


def test_each_fault_of_a_schema_is_found_by_one_child(vendors, monkeypatch):
    library = infini.Library("moe", distribution="vllm", glob="vllm/_moe_C.*.so")
    right = f"_moe_C::{support.SCHEMAS['_moe_C']['topk_softmax']}"
    declarations = {
        "add": (right.replace(", ", ",  "), "CUDA", None),
        "mul": (right.replace("bool", "int"), "CUDA", "the schema differs: the library has _moe_C"),
        "silu": ("_moe_C::absent() -> ()", "CUDA", "the library does not register _moe_C::absent"),
        "cast": (right, "XPU", "_moe_C::topk_softmax has no kernel for the dispatch key XPU"),
        "copy": (right, "Cuda", "torch has no dispatch key 'Cuda'"),
        "linear": ("_moe_C::f(Tensor", "CUDA", "the schema cannot be parsed"),
    }
    for name, (schema, key, _) in declarations.items():
        where = {"platform": "cpu", "slot": TEST_SLOT, "library": library}
        infini.link(name, **where, schema=schema, dispatch_key=key)(lambda function: None)
    monkeypatch.setattr(torch.ops, "load_library", None)
    assert reason("add") is None
    monkeypatch.setattr(schemas, "_probe", None)
    for name, (_, _, start) in list(declarations.items())[1:]:
        assert reason(name).startswith(start)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("int absent(); int value = absent();", "cannot be loaded: .*undefined symbol"),
        (
            'extern "C" int puts(const char*), raise(int); int value = puts("[]") + raise(9);',
            "loading the library ends Python with status -9",
        ),
    ],
)
def test_a_library_that_does_not_load_harms_only_the_child(site, source, expected):
    install(site, "small")
    compile_cpp(site / "kernels.so", source, "-shared")
    assert re.search(expected, declare(schema="small::f() -> ()", dispatch_key="CPU").reason)


@pytest.mark.parametrize(("found", "children"), [([None, "differs"], 1), (["no", "no"], 2)])
def test_a_check_is_remembered_unless_all_is_wrong(small, monkeypatch, found, children):
    probes = []
    monkeypatch.setattr(schemas, "_probe", lambda *request: probes.append(request) or found)
    expected = (("small::f() -> ()", "CPU"), ("small::f(int n) -> ()", "CPU"))
    for _ in range(2):
        assert schemas.problems.__wrapped__(small, CPU, expected) == found
    assert len(probes) == children


@pytest.mark.parametrize(
    ("tail", "is_known"),
    [
        ("std::optional<at::Generator>", True),
        ("std::optional<at::Generator>, int", True),
        ("std::optional<at::Tensor>", True),
        ("std::optional<at::Tensor>, int", True),
        ("std::optional<at::Tensor>, int, bool", False),
    ],
)
def test_the_forms_of_mha_varlen_fwd(site, monkeypatch, tail, is_known):
    source = """namespace at { class Tensor; struct Generator; }
    namespace std { template <class> struct optional {}; }
    using T = at::Tensor;
    using O = std::optional<T>;
    namespace flash {
    void mha_varlen_fwd(T&, const T&, const T&, O&, const T&, const T&, O&, std::optional<const T>&,
                        O&, O&, int, int, float, float, bool, bool, int, int, float, bool, TAIL) {}
    }"""
    install(site, "flash_attn")
    compile_cpp(site / "flash_attn_2_cuda.so", source.replace("TAIL", tail), "-shared")
    provider = support.shipped("flash_attn_varlen_func", "nvidia")
    found = resolution.resolve(provider)
    if is_known:
        assert found.form.symbol.endswith(f"bool, {tail})")
        monkeypatch.setenv("CXX", "absent++")
        assert resolution.resolve.__wrapped__(provider).reason.startswith("there is no C++")
    else:
        assert found.reason.count("does not export") == 1
        assert found.reason.endswith(f"bool, {tail})")


def test_a_clean_check_is_remembered_until_the_file_changes(small, code, monkeypatch):
    probes = []
    monkeypatch.setattr(schemas, "_probe", lambda *request: probes.append(request) or [None])
    check, expected = schemas.problems.__wrapped__, (("small::f() -> ()", "CPU"),)
    assert check(small, CPU, expected) == check(small, CPU, expected) == [None]
    assert len(probes) == 1
    small.write_bytes(code + b"\0")
    check(small, CPU, expected)
    assert len(probes) == 2
