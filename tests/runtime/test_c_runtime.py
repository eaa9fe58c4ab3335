"""The runtime, driven by a C program with no Python headers or library. See client.c."""

import functools
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RUNTIME = HERE.parents[1] / "src/infini/runtime/c"
THREADED = ["teams", "stopping", "shared_cache", "borrowing"]
# A sanitiser's own threads and locks do not suit signals and forks.
PLAIN = [*THREADED, "absent_helpers", "cache_in_a_fork", "children"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    @functools.cache
    def build(*flags):
        path = tmp_path_factory.mktemp("client") / "client"
        sources = [HERE / "client.c", *RUNTIME.glob("*.c")]
        command = ["cc", "-std=gnu11", "-O2", "-g", "-Wall", "-rdynamic", *flags, "-I", RUNTIME]
        subprocess.run([*command, "-o", path, *sources, "-ldl", "-lm", "-lpthread"], check=True)
        return path

    return lambda scenario, *flags: subprocess.run(
        [build(*flags), scenario], capture_output=True, text=True, timeout=200
    )


@pytest.mark.parametrize("scenario", PLAIN)
def test_a_scenario(scenario, client):
    done = client(scenario)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("scenario", THREADED)
def test_a_scenario_has_no_data_race(scenario, client):
    done = client(scenario, "-fsanitize=thread")
    if "FATAL: ThreadSanitizer" in done.stderr:
        pytest.skip("this kernel lays out memory in a way that ThreadSanitizer does not know")
    assert (done.returncode, done.stderr) == (0, "")
