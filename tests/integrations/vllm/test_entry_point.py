"""When the plugin turns itself on, against a stand-in for vLLM."""

import os
import sys
import types
from unittest import mock

import pytest

import _infini_vllm
from tests.support.accelerators import add_package
from tests.support.processes import run_python

OURS = "infini.integrations.vllm.platform.InfiniPlatform"
STAND_IN = """
    import types
    __version__ = {version!r}
    envs = types.SimpleNamespace(VLLM_PLUGINS=None)
    platforms = types.SimpleNamespace(builtin_platform_plugins=dict(cuda=lambda: {found!r}))
"""


@pytest.fixture
def vllm(monkeypatch):
    module = types.ModuleType("vllm")
    exec(STAND_IN.replace("    ", "").format(version="0.36.0", found=None), vars(module))
    monkeypatch.setitem(sys.modules, "vllm", module)
    with mock.patch.dict(os.environ, INFINI_OPS_VLLM=""):
        yield module


def fail():
    raise RuntimeError("there is no driver")


@pytest.mark.parametrize(
    ("choice", "detector", "expected"),
    [
        ("", lambda: None, OURS),
        ("", fail, OURS),
        ("", lambda: "Cuda", None),
        ("1", lambda: "Cuda", OURS),
        ("0", lambda: None, None),
    ],
)
def test_it_gives_way_to_vllms_platforms_unless_it_is_forced(vllm, choice, detector, expected):
    os.environ["INFINI_OPS_VLLM"] = choice
    vllm.platforms.builtin_platform_plugins["rocm"] = detector
    assert _infini_vllm.platform_name() == expected


@pytest.mark.parametrize(
    ("source", "allowed", "expected"),
    [
        ("def detect(): return 'Npu'", None, None),
        ("def detect(): return 'Npu'", ["infini"], OURS),
        ("def detect(): pass", None, OURS),
        ("raise ImportError", None, OURS),
    ],
)
def test_it_gives_way_to_other_plugins(vllm, tmp_path, monkeypatch, source, allowed, expected):
    add_package(tmp_path, {"vllm.platform_plugins": "npu = npu_plugin:detect"}, npu_plugin=source)
    monkeypatch.syspath_prepend(tmp_path)
    vllm.envs.VLLM_PLUGINS = allowed
    with mock.patch.dict(sys.modules):
        assert _infini_vllm.platform_name() == expected


def test_a_bad_value_is_named(vllm):
    os.environ["INFINI_OPS_VLLM"] = "yes"
    with pytest.raises(ValueError, match="INFINI_OPS_VLLM needs to be 0 or 1, got 'yes'"):
        _infini_vllm.platform_name()


@pytest.mark.parametrize("version", ["0.36.0", "0.36.0+cu129"])
def test_the_tested_version_gets_no_warning(vllm, caplog, version):
    vllm.__version__ = version
    assert _infini_vllm.platform_name() == OURS
    assert not caplog.records


def run_beside(folder, code, **stand_in):
    add_package(folder, {}, vllm=STAND_IN.format(**stand_in))
    path = os.pathsep.join([str(folder), os.path.dirname(_infini_vllm.__file__)])
    return run_python(code, PYTHONPATH=path, INFINI_OPS_VLLM="")


def test_where_it_is_off_it_loads_and_says_nothing(tmp_path):
    code = """
        import sys, _infini_vllm
        print(_infini_vllm.platform_name(), "infini" in sys.modules)
    """
    assert run_beside(tmp_path, code, version="0.99.0", found="Cuda") == ("None False", "")


def test_an_untested_version_gets_one_warning_before_the_platform_is_imported(tmp_path):
    """vLLM calls the entry point twice in each of a server's processes."""
    code = """
        import subprocess, sys
        twice = "import _infini_vllm as plugin; plugin.platform_name(); plugin.platform_name()"
        exec(twice)
        subprocess.run([sys.executable, "-c", twice], check=True)
        print("infini" in sys.modules)
    """
    output, errors = run_beside(tmp_path, code, version="0.99.0", found=None)
    (warning,) = errors.splitlines()
    assert output == "False"
    assert "tested with vLLM 0.36.0, and this is 0.99.0" in warning
