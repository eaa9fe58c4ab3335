"""The headers of `infini::ops`, against a fake of the C library that describes what it receives."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

from infini.backends import REGISTRY
from infini.core import dtypes, signatures
from infini.core.contract import CONTRACTS, Contract, scoped_class_name
from infini.cpp import PREFIX, headers
from infini.formats.packed import PackedWeight
from infini.runtime import readers
from tests.support.cpp import COMPILER, INCLUDE, WARNINGS, build, run

SOURCES = Path(__file__).parent / "ops"
UNITS = [SOURCES / f"{name}.cc" for name in ("calling", "return_values", "own_operators")]
TESTS = [name for unit in UNITS for name in re.findall(r"^TEST\((\w+)", unit.read_text(), re.M)]
STRICT = ["-Wpedantic", "-Wshadow"]
TOP_LEVEL = {
    "cloneable.h": "Cloneable",
    "config.h": "Config",
    "data_type.h": "DataType",
    "device.h": "Device",
    "handle.h": "Handle",
    "operator.h": "Operator",
    "runtime.h": "Runtime",
    "tensor.h": "Tensor",
}

# For each type: how C++ spells it, an argument, and the fake's text for that. `#` is the place.
INTS = ("std::vector<std::int64_t>", "{#, -1}", "[#, -1]")
INT = ("std::int64_t", "-5000000000 - #", "-50000000#")
ARGUMENTS = {
    **dict.fromkeys(signatures.TENSOR_TYPES, ("Tensor", "t[#]", "t#")),
    **dict.fromkeys(("int", "~int"), INT),
    **dict.fromkeys(("[int]", "int | [int]"), INTS),
    "float": ("double", "#.1", "#.1f"),
    "bool": ("bool", "true", "True"),
    "str": ("std::string", '"s#"', "'s#'"),
    "dtype": ("DataType", "DataType::kBFloat16", "4:16:1"),
    "packed": ("PackedWeight", '{t[#], t[10], "f", 1, 2}', "[t#, t10, 'f', 1, 2]"),
    "[[int]]": ("std::vector<std::vector<std::int64_t>>", "{{#, 1}, {}}", "[[#, 1], []]"),
    "[float]": ("std::vector<double>", "{#.1}", "[#.1f]"),
    "[T]": ("std::vector<Tensor>", "{t[#], t[10]}", "[t#, t10]"),
    "[T?]": ("std::vector<std::optional<Tensor>>", "{std::nullopt, t[#]}", "[None, t#]"),
}
FLOAT, UNSIGNED = ("float", "#.5f", "#.5f"), ("std::uint64_t", "#", "#u")
OTHER_NUMBERS = {
    **dict.fromkeys(("rms_norm.eps", "add_rms_norm.eps", "fused_add_rms_norm.epsilon"), FLOAT),
    **{f"paged_attention{part}_infinilm.scale": FLOAT for part in ("", "_prefill")},
    **{f"random_sample_infinilm.{name}": FLOAT for name in ("random_val", "topp", "temperature")},
    **dict.fromkeys(("gemm.alpha", "gemm.beta"), FLOAT),
    **dict.fromkeys(("gemm.trans_a", "gemm.trans_b"), ("int", "#", "#")),
    **{f"top_k_top_p_sample_infinilm.{name}": UNSIGNED for name in ("seed", "offset")},
}
OVERLOADS = """\
#include <infini/ops.h>
#include <cstdio>
#include "check.h"
#include "fake_library.h"
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
using namespace infini::ops;
static std::vector<Tensor> t;

static void Print(const char* name, std::initializer_list<InfiniOpsValue> values) {
  const InfiniOpsOptions options = {};
  infini_ops_call(detail::Find(name), values.begin(), values.size(), &options);
  std::puts(fake::last_call.c_str());
}

// Going through `Call` instead would take over twice as long to compile.
template <typename Op>
struct Runner final : Op {
  void Run(std::initializer_list<InfiniOpsValue> list) const override { Print(Op::kName, list); }
};

TEST(print_every_overload) {
  for (std::uintptr_t i = 0; i < 50; ++i) t.push_back(Tensor(reinterpret_cast<void*>(i), {1}));
"""


def contracts():
    return [REGISTRY.contract(name) for name in sorted(REGISTRY.known_names())]


def exact_arguments(contract, signature):
    """Yields the C++ type of each parameter, an argument, and the fake's text for it."""
    for place, (name, kind, is_optional, _) in enumerate(signature, 11):
        texts = OTHER_NUMBERS.get(f"{contract.name}.{name}", ARGUMENTS[kind])
        type_name, value, shown = (text.replace("#", str(place)) for text in texts)
        if is_optional:
            value = f"{type_name}{value}" if value.startswith("{") else value
            type_name, value = f"std::optional<{type_name}>", f"{{{value}}}"
        yield type_name, value, shown


def every_overload():
    """Returns a program that calls each overload with its exact types, and what that prints."""
    variables, calls, lines = {}, [], []
    for contract in contracts():
        runner = f"Runner<{'::'.join(scoped_class_name(contract.name))}>"
        statements = []
        for signature in contract.signatures:
            names, shown = [], []
            for type_name, value, text in exact_arguments(contract, signature):
                names.append(variables.setdefault((type_name, value), f"v{len(variables)}"))
                shown.append(text)
            if contract.name.endswith("rms_norm") and not any("eps" in p.name for p in signature):
                shown.insert([p.name for p in signature].index("out"), "1e-06f")
            statements.append(f"op({', '.join(names)});")
            lines.append(f"call {contract.name}({', '.join(shown)})")
        calls.append(f"{{ const {runner} op; {' '.join(statements)} }}")
    declarations = [f"const {kind} {name} = {value};" for (kind, value), name in variables.items()]
    return "\n".join([OVERLOADS, *declarations, *calls, "}"]), lines


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    (folder / "overloads.cc").write_text(every_overload()[0])
    sources = [*UNITS, folder / "overloads.cc", SOURCES / "check.cc", SOURCES / "fake_library.cc"]
    return build(folder / "program", *STRICT, f"-I{SOURCES}", *sources, libraries=[])


def check_syntax(folder, source, *flags, status=0):
    (folder / "source").write_text(source)
    flags = ("-x", "c++", "-std=c++17", *flags)
    command = [COMPILER, *flags, *WARNINGS, *STRICT, *INCLUDE, "-fsyntax-only", folder / "source"]
    return run(*command, status=status, LC_ALL="C").stderr


@pytest.mark.parametrize("name", TESTS)
def test_in_cpp(program, name):
    run(program, name)


def test_exact_types_select_each_overload_and_arrive_as_they_are(program):
    assert run(program, "print_every_overload").stdout.splitlines() == every_overload()[1]


def test_numbers_have_the_types_of_the_cpp_infiniops():
    declared = {
        f"{operator}.{name}": type_name
        for operator, parameters in headers.NUMBER_TYPES.items()
        for name, type_name in parameters.items()
    }
    assert declared == {key: texts[0] for key, texts in OTHER_NUMBERS.items()}
    for operator, parameters in headers.NUMBER_TYPES.items():
        assert set(parameters) <= set(CONTRACTS[operator].parameter_names)


def test_the_library_gives_each_value_to_the_parameter_that_cpp_gave_it_to():
    """The C interface carries no overload, so the planner has to find it again from the values."""
    x = np.zeros(1)
    values = {
        **dict.fromkeys(signatures.TENSOR_TYPES, x),
        **dict.fromkeys(("int", "~int"), 1),
        **dict.fromkeys(("[int]", "int | [int]"), (1,)),
        "float": 0.5,
        "bool": True,
        "str": "s",
        "dtype": dtypes.float32,
        "[[int]]": ((1,),),
        "[float]": (0.5,),
        "[T]": (x,),
        "[T?]": (None, x),
        "packed": PackedWeight(x, None, "f32", 1, 1),
    }
    values = {kind: readers.describe(value, 0) for kind, value in values.items()}
    for contract in contracts():
        for signature, is_full in itertools.product(contract.signatures, (True, False)):
            passed = [values[p.type] if is_full or not p.is_optional else None for p in signature]
            # `div(input, other)` becomes the form whose `rounding_mode` is `None`.
            found = contract.match(passed, ()).signature[: len(signature)]
            assert [p.name for p in found] == [p.name for p in signature], contract.name
            for own, other, value in zip(signature, found, passed, strict=True):
                assert value is None or own.type == other.type, contract.name


def test_what_is_deprecated():
    hand_written = {name for name, contract in CONTRACTS.items() if contract.is_deprecated}
    legacy = {name for name in CONTRACTS if name.endswith("_infinilm")}
    others = {"add_rms_norm", "causal_softmax", "scaled_softmax", "swiglu", "top_k_top_p_sampler"}
    assert (len(legacy), hand_written) == (19, legacy | others)
    assert not [c.name for c in contracts() if c.is_deprecated and c.name not in CONTRACTS]
    for name, shown in [
        ("embedding", "input, weight, padding_idx: int, scale_grad_by_freq: bool, sparse: bool"),
        ("special_round", "input, decimals: int"),
    ]:
        (signature,) = REGISTRY.contract(name).deprecated_signatures
        assert signatures.show(signature) == f"{shown}, out"


def test_naming_a_deprecated_class_or_overload_warns(tmp_path):
    source = """
        #include <base/clamp_max.h>
        #include <base/kv_caching_infinilm.h>
        #include <base/swiglu.h>
        using namespace infini::ops;
        void Use(const Tensor& x, const ClampMax& op) {
          Swiglu::Call(x, x, x);
          KvCachingInfinilm::clear_cache();
          op(x, x);
          op(x, x, x);
          ClampMax::Call(x, x);
        }
    """
    errors = check_syntax(tmp_path, source, status=1)
    places = set(re.findall(r"^(\S+):(\d+):\d+: error: .* is deprecated", errors, re.M))
    assert places == {(str(tmp_path / "source"), line) for line in "789"}
    assert "use `SiluAndMul`" in errors


def test_prefixes_become_namespaces():
    names = "rms_norm special_i0e fft_rfft2 linalg_det internal_linalg_solve_ex internal_fft_c2c"
    scoped = "RmsNorm special::I0e fft::Rfft2 linalg::Det internal::linalg::SolveEx"
    expected = [*scoped.split(), "internal::fft::C2c"]
    assert ["::".join(scoped_class_name(name)) for name in names.split()] == expected


@pytest.mark.parametrize("header", ["cloneable.h", "config.h", "handle.h", "tensor.h"])
def test_a_header_compiles_alone(tmp_path, header):
    """The others forward to the same files as these, or come first in one of `UNITS`."""
    check_syntax(tmp_path, f"#include <{header}>\nusing infini::ops::{TOP_LEVEL[header]};\n")


def test_a_programs_own_headers_and_macros_do_not_displace_ours(tmp_path):
    (tmp_path / "base").mkdir()
    for name in (*TOP_LEVEL, "base/add.h"):
        (tmp_path / name).write_text("#error\n")
    lines = [f"#define {name} 64" for name in "ABMN"] + ["#include <infini/ops.h>"]
    for header, name in TOP_LEVEL.items():
        lines += [f'#include "{PREFIX}/include/{header}"', f"using infini::ops::{name};"]
    check_syntax(tmp_path, "\n".join([*lines, ""]), f"-I{tmp_path}")


def test_the_main_header_is_empty_in_c(tmp_path):
    (tmp_path / "main.c").write_text("#include <infini/ops.h>\n")
    assert not run("cc", "-std=c89", *INCLUDE, "-E", "-P", tmp_path / "main.c").stdout.strip()


def test_a_docstring_stays_inside_its_comment(tmp_path):
    doc = "It has */ and\n// File: x.h\nand ends in \\"
    contract = Contract("mine", [signatures.parse("input, out")], lambda: None, doc)
    _, header, _ = re.split(r"^// File: \S+\n", headers.text([contract]), flags=re.M)
    assert "/// It has */ and\n" in header
    check_syntax(tmp_path, header.removeprefix("#pragma once") + "using infini::ops::Mine;\n")
