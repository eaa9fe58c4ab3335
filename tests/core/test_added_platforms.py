"""`infini.Platform`, its entry points, and calls on the devices of real plugins."""

import importlib
import os
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infini import Platform
from infini.cli import main
from infini.core import platforms, plugins
from tests.support.accelerators import Plugin, add_package, installed
from tests.support.processes import finish, run_python, start_python
from tests.support.triton_workers import needs_triton

ROOT = Path(__file__).parents[2]
HOME = {"home_variable": "ACME_HOME", "default_home": "/opt/acme"}


def declaration(name="acme", device_type="acme", more=""):
    call = f"infini.Platform({name!r}, device_type={device_type!r}, {more})"
    return f"import infini\nPLATFORM = {call}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs modules, each with an entry point for its `PLATFORM`."""
    names = []

    def forget():
        plugins.entry_points.cache_clear()
        platforms.forget()

    def add(*, helpers=(), **modules):
        names.extend([*modules, *helpers])
        lines = "\n".join(f"{name} = {name}:PLATFORM" for name in modules)
        add_package(tmp_path, {"infini.platforms": lines}, **modules, **dict(helpers))
        forget()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(platforms, "_added", {})
    monkeypatch.setattr(platforms, "_has_all_rows", False)
    monkeypatch.setattr(plugins, "_failures", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield add
    forget()
    for name in names:
        sys.modules.pop(name, None)


def test_a_declaration_keeps_what_it_is_given():
    limits = {"tile": 512, "warps": [4, 1], "lacks": {"float64"}}
    toolchain = {**HOME, "forced_header": Path("/opt/acme/fix.h")}
    row = Platform("acme-2", device_type="acme", limits=limits, toolchain=toolchain)
    assert row.limits == (512, 8192, (1, 4), 65535, 65536, ("float64",))
    assert row.toolchain == ("ACME_HOME", "/opt/acme", "", "/opt/acme/fix.h")
    assert {row: 1}[row]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"name": 3}, TypeError, "`name` needs lower-case letters.* got 3"),
        ({"name": "Acme"}, ValueError, "`name` needs lower-case letters.* got 'Acme'"),
        ({"name": ""}, ValueError, "`name` needs lower-case"),
        ({"name": "nvidia"}, ValueError, "`name` needs to differ from .*'nvidia'"),
        ({"name": "npu"}, ValueError, "`name` needs to differ from .*'ascend'"),
        ({"name": "meta"}, ValueError, "`name` needs to be none of"),
        ({"device_type": "acme:0"}, ValueError, "`device_type` needs .* no number, got 'acme:0'"),
        ({"device_type": "cpu"}, ValueError, "`device_type` needs to be an accelerator's"),
        ({"device_type": "moore"}, ValueError, "`device_type` needs to differ from the name"),
        ({"device_type": "cuda"}, ValueError, "`detect` needs a function that tells .*'nvidia'"),
        ({"detect": True}, TypeError, "`detect` needs a function of one argument, got True"),
        ({"plugin": "torch-acme"}, ValueError, "`plugin` needs the name of a module"),
        ({"plugin": os}, TypeError, "`plugin` needs the name of a module"),
        ({"stream_attribute": "a.b"}, ValueError, "`stream_attribute` needs the name"),
        ({"storage_constructor": "make"}, ValueError, "`storage_constructor` needs a `plugin`"),
        (
            {"device_type": "cuda", "detect": bool, "private_format": int},
            ValueError,
            "`private_format` needs a `device_type` of the plugin's own",
        ),
        ({"limits": [1]}, TypeError, "`limits` needs a dict with keys among tile, "),
        ({"limits": {"warp": 1}}, ValueError, "got 'warp'; did you mean 'warps'"),
        ({"limits": {"tile": 1000}}, ValueError, r"tile.*power of two from 256 .* got 1000"),
        ({"limits": {"max_programs": True}}, TypeError, "max_programs.* got True"),
        ({"limits": {"warps": 4}}, TypeError, "warps.* a list of powers of two"),
        ({"limits": {"warps": []}}, ValueError, "warps.* a list of powers of two"),
        ({"limits": {"lacks": "float64"}}, TypeError, "lacks.* a list of the names"),
        ({"limits": {"lacks": ["fp64"]}}, ValueError, "lacks.* got 'fp64'"),
        ({"toolchain": {"home_variable": "A"}}, ValueError, "needs the key 'default_home'"),
        ({"toolchain": {**HOME, "home_variable": "$A"}}, ValueError, "the name of a variable"),
        ({"toolchain": {**HOME, "forced_header": "a.h"}}, ValueError, "an absolute path, got"),
        ({"toolchain": {**HOME, "late_includes": "/a"}}, ValueError, "a glob relative to"),
    ],
)
def test_a_malformed_declaration_says_what_to_change(change, kind, message):
    with pytest.raises(kind, match=f"^Platform: .*{message}"):
        Platform(**{"name": "acme", "device_type": "acme", **change})


_JUNK = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4) | st.just("acme"),
    lambda junk: (
        st.lists(junk, max_size=2)
        | st.dictionaries(st.sampled_from([*platforms.CPU.limits._fields, *HOME, 1]), junk)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.sampled_from(["name", "device_type", "plugin", "limits", "toolchain"]), _JUNK)
def test_any_argument_is_taken_or_refused_in_our_words(name, value):
    try:
        outcome = repr(Platform(**{"name": "acme", "device_type": "acme", name: value}))
    except (TypeError, ValueError) as error:
        outcome = str(error)
    assert outcome.startswith(("Platform(", "Platform: `"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise OSError('no [driver]')", r"OSError: no \[driver\]"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("", "AttributeError"),
        ("PLATFORM = 'acme'", "needs to name an infini.Platform, got 'acme'"),
        (declaration("nvidia"), "`name` needs to differ"),
        (declaration("acme", "other"), "`name` needs to differ"),
        (declaration("other", "acme"), "`detect` needs a function"),
    ],
)
def test_a_broken_entry_point_gets_one_warning_and_leaves_the_rest(install, source, message):
    install(a_good=declaration(), b_broken=source, c_good=declaration("last", "last"))
    with pytest.warns(RuntimeWarning, match=f"`b_broken = b_broken:PLATFORM`.*{message}") as caught:
        assert list(platforms.known()) == [*platforms.PLATFORMS, "acme", "last"]
    assert len(caught) == 1
    assert platforms.known()["acme"].device_type == "acme"
    assert platforms.present() == [platforms.CPU]


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (None, "No module named 'acme_plugin'"),
        ("raise SystemExit('no driver')", "acme_plugin, the plugin of acme: SystemExit: no driver"),
        ("", r"does not register torch\.acme"),
        ("import torch; torch.acme.is_available = lambda: 1 / 0", "device acme: ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_gets_one_warning(install, monkeypatch, plugin, message):
    helpers = {} if plugin is None else {"acme_plugin": plugin}
    install(vendor=declaration(more="plugin='acme_plugin'"), helpers=helpers)
    if plugin:
        monkeypatch.setattr(torch, "acme", Plugin("acme"), raising=False)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert platforms.present() == [platforms.CPU]
    assert len(caught) == 1
    assert platforms.find("acme") is None


def test_a_vendors_build_of_cuda_is_asked_before_ours(install, monkeypatch):
    install(vendor=declaration("acme", "cuda", "detect=lambda torch: hasattr(torch, 'is_acme')"))
    with installed("amd"):
        assert platforms.find("cuda").name == "amd"
        assert platforms.find("acme") is None
    with installed("amd"), monkeypatch.context() as patch:
        patch.setattr(torch, "is_acme", True, raising=False)
        assert platforms.accepted_names() == ["cpu", "acme", "cuda"]
    monkeypatch.setenv("INFINI_OPS_PLATFORM", "acme")
    with installed("nvidia"):
        assert platforms.find("cuda").name == "acme"


def test_a_detect_that_raises_leaves_the_device_to_the_others(install):
    install(vendor=declaration("acme", "cuda", "detect=lambda torch: torch.is_acme"))
    with installed("nvidia"), pytest.warns(RuntimeWarning, match="acme, whose `detect` fails"):
        assert platforms.find("cuda").name == "nvidia"


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_module_sees_its_own_platform_once_it_has_defined_it(
    install, monkeypatch, is_imported_first
):
    look = "seen.append(('acme' in platforms.known(), bool(platforms.find('acme'))))\n"
    start = "from infini.core import platforms\nseen = []\n"
    install(vendor=start + look + declaration() + look)
    monkeypatch.setattr(torch, "acme", Plugin("acme"), raising=False)
    if is_imported_first:
        importlib.import_module("vendor")
    assert platforms.find("acme") is sys.modules["vendor"].PLATFORM
    assert sys.modules["vendor"].seen == [(False, False), (True, True)]


def test_a_plugin_that_asks_during_its_import_is_found_afterwards(install, monkeypatch):
    plugin = """
        import torch
        from infini.core import platforms
        early = platforms.find("acme")
        torch.acme = torch.cpu
    """
    install(vendor=declaration(more="plugin='acme_plugin'"), helpers={"acme_plugin": plugin})
    monkeypatch.setattr(torch, "acme", None, raising=False)
    del torch.acme
    assert importlib.import_module("acme_plugin").early is None
    assert platforms.find("acme").name == "acme"


def test_threads_that_ask_at_once_all_get_the_row(install):
    install(vendor="import time; time.sleep(0.05)\n" + declaration())
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(platforms.known().get("acme")))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [sys.modules["vendor"].PLATFORM] * 4


def test_info_survives_a_broken_package(install, capsys):
    install(vendor="raise SystemExit(1)")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["info"]) == 0
    output, errors = capsys.readouterr()
    assert "rms_norm" in output
    assert errors.count("cannot load the entry point `vendor = vendor:PLATFORM`") == 1


def test_calls_on_cpu_read_no_entry_points():
    code = """
        import sys, numpy as np, infini.ops
        infini.ops.relu(np.ones(3, "f"))
        print("infini.core.plugins" in sys.modules)
    """
    assert run_python(code)[0] == "False"


def run_with_plugins(function, folder, **variables):
    paths = [folder, ROOT, ROOT / "examples/vendor/src", os.environ.get("PYTHONPATH", "")]
    code = f"from tests.support import plugin_calls; plugin_calls.{function}()"
    finish(start_python(code, PYTHONPATH=os.pathsep.join(map(str, paths)), **variables))


def test_a_device_with_no_row_runs_on_slot_8(tmp_path):
    run_with_plugins("on_a_device_with_no_row", tmp_path)


@needs_triton
def test_an_added_platform_reaches_the_triton_kernels(tmp_path):
    more = "plugin='torch_acme', limits={'tile': 256, 'max_row': 256, 'lacks': ['float16']}"
    points = {"infini.platforms": "zenith = vendor:PLATFORM"}
    add_package(tmp_path, points, vendor=declaration("zenith", "acme", more))
    run_with_plugins("on_an_added_platform_in_the_interpreter", tmp_path, TRITON_INTERPRET=1)


@needs_triton
def test_an_added_platform_with_no_triton_back_end_runs_on_slot_8(tmp_path):
    points = {"infini.platforms": "acme = vendor:PLATFORM"}
    add_package(tmp_path, points, vendor=declaration(more="plugin='torch_acme'"))
    run_with_plugins("on_an_added_platform_that_triton_cannot_serve", tmp_path, TRITON_INTERPRET=0)


@needs_triton
def test_ascends_storages_and_private_formats(tmp_path):
    run_with_plugins("on_ascend", tmp_path, TRITON_INTERPRET=1)
