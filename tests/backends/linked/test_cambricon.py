"""The shipped Apex providers on a stand-in device, and Neuware's half types."""

import ctypes
import json
import subprocess

import pytest

from infini import cli
from infini.backends.linked import toolchain
from infini.backends.linked.providers import Inactive
from infini.core.platforms import PLATFORMS
from tests.backends.linked import support

CAMBRICON = PLATFORMS["cambricon"]
HEADER = toolchain.INCLUDE / "neuware_halves.h"


@pytest.mark.slow
def test_apex_end_to_end_with_slot_8_deselected(vendors, tmp_path, monkeypatch, capsys):
    """As in an image: built where there is no device, and used where there is no compiler."""
    monkeypatch.setenv("NEUWARE_HOME", str(support.NEUWARE))
    assert cli.main(["link", "--build", "--platform", "cambricon", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["providers"]
    assert [row["active"] for row in rows] == [True, True]

    selection = tmp_path / "ops.json"
    only_linked = {"implementations": [16]}
    selection.write_text(json.dumps({"silu_and_mul": only_linked, "rms_norm": only_linked}))
    output, _ = support.run_python(
        (support.STAND_INS / "cambricon_user.py").read_text("utf-8"),
        paths=[vendors, support.STAND_INS / "plugin"],
        INFINI_OPS_OPS=str(selection),
        CXX="absent++",
    )
    assert output == "finished"


@pytest.fixture
def flags(monkeypatch):
    monkeypatch.setenv("NEUWARE_HOME", str(support.NEUWARE))
    return toolchain.compile_flags(CAMBRICON)


def link_two_sources(folder, flags, header):
    sources = {}
    for name in ("first", "second"):
        source = folder / f"{name}.cpp"
        body = "return float(__half(bfloat16_t{2}) + __half(3.0f)) + __bfloat16_is_zero({0});"
        source.write_text(f'#include "{header}"\nextern "C" int {name}() {{ {body} }}\n')
        sources[source] = flags
    toolchain.build(sources, folder / "both.so")
    return ctypes.CDLL(str(folder / "both.so"))


@pytest.mark.parametrize("header", ["bang_bf16.h", "vendor_types.h"])
def test_half_types_link_only_with_the_forced_header(flags, header, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    without = [flag for flag in flags if flag not in ("-include", str(HEADER))]
    with pytest.raises(Inactive, match="multiple definition of `__half::__half") as failure:
        link_two_sources(tmp_path, without, header)
    assert str(failure.value).startswith("linking")

    library = link_two_sources(tmp_path, flags, header)
    assert (library.first(), library.second()) == (6, 6)


def test_the_header_is_forced_on_cambricon_host_sources_only(flags):
    assert str(HEADER) in flags
    assert str(HEADER) not in toolchain.compile_flags(CAMBRICON, ".mlu")
    forced = [name for name, row in PLATFORMS.items() if "-include" in toolchain.compile_flags(row)]
    assert forced == ["cambricon"]


def macros(*flags):
    command = [*toolchain.compiler(), *flags, "-dM", "-E", "-xc++", "/dev/null"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {line.split()[1]: line.split()[2:] for line in lines}


def test_the_header_restores_the_macros_that_it_borrows(flags):
    after = macros(*flags, "-D__mlu_host__=theirs")
    assert "__BANG_BF16_H__" in after
    assert after["__mlu_host__"] == ["theirs"]
    assert not {"__BANGCC__", "__mlu_func__"} & set(after)


@pytest.mark.parametrize("compiler", ["-D__BANGCC__", "-D__CUDACC__", "-U__GNUC__"])
def test_the_header_does_nothing_for_other_compilers(flags, compiler):
    assert "__BANG_FP16_H__" not in macros(*flags, compiler)


def test_the_header_does_nothing_without_neuware(tmp_path, monkeypatch):
    monkeypatch.setenv("NEUWARE_HOME", str(tmp_path / "absent"))
    assert "__BANG_FP16_H__" not in macros(*toolchain.compile_flags(CAMBRICON))
