"""A PyTorch device in C++ on our prefix. Compiling it takes 20 s, so only `-m slow` runs these."""

import importlib.util
import sys
import sysconfig
from pathlib import Path

import pytest

from infini.cpp import PREFIX
from tests.support import cpp

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Like torch-infini, the plugin is linked with no rpath."""
    spec = importlib.util.find_spec("torch") or pytest.skip("torch is not installed")
    torch, folder = Path(spec.origin).parent, tmp_path_factory.mktemp("torch_plugin")
    flags = ["-shared", "-fPIC", f"-isystem{torch}/include"]
    flags.append(f"-isystem{sysconfig.get_path('include')}")
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    libraries += [f"-L{PREFIX}/lib", "-linfiniops", "-linfinirt"]
    plugin, source = folder / "torch_plugin.so", HERE / "torch_plugin.cc"
    cpp.build(plugin, source, *flags, standard="c++20", libraries=libraries)
    command = [sys.executable, HERE / "torch_plugged.py", folder]
    return lambda steps: cpp.run(*command, *steps.split(), LD_LIBRARY_PATH=PREFIX / "lib")


@pytest.mark.parametrize("steps", ["threads results backward library", "library compiler"])
def test_the_device_agrees_with_the_cpu(steps, run):
    assert run(steps).stderr == ""
