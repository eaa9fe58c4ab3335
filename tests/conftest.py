import gc
import os
import signal

import pytest

from infini.core import platforms

collect_ignore = ["vllm"]  # Unless the command names it, as `make test-vllm` does.


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        nargs="+",
        metavar="PLATFORM",
        help="where to run the operator cases, such as cpu nvidia cambricon (default: all found)",
    )


def pytest_generate_tests(metafunc):
    if "platform" in metafunc.fixturenames:
        metafunc.parametrize("platform", _platforms(metafunc.config), ids=lambda row: row.name)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("on_device"):
            # PyTorch would pass the test in place of a kernel that does not work.
            item.add_marker(pytest.mark.filterwarnings("error:.*(falls back to|uses) PyTorch"))


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """Or each `gc.collect()` would walk torch, transformers and every test's item."""
    gc.freeze()
    yield
    gc.unfreeze()  # Triton reports its own objects as leaks unless they are collected.


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and would pass that on to the tests' processes.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("numprocesses", None):
        # The workers fill the cores, so a spinning thread only delays the one that it waits for.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Its pool imports torch anew.
    gc.set_threshold(50_000)  # By default, walking torch's objects takes a tenth of the time.
    _platforms(config)


def _platforms(config):
    names = config.getoption("devices")
    if absent := [name for name in names or () if not platforms.find(name)]:
        found = " ".join(row.name for row in platforms.present())
        raise pytest.UsageError(f"--devices: {' '.join(absent)} not found here; found {found}")
    return [platforms.find(name) for name in names] if names else platforms.present()
