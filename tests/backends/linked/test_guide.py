"""The vendors' guide, followed to a passing check. `make test-install` tries `examples/vendor`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
GUIDE = (Path(__file__).parents[3] / "docs/vendors.md").read_text("utf-8")
INSTALL = shlex.quote(sys.executable) + " -m pip install --no-index --no-build-isolation -t site ."


def follow(folder, guide):
    files = re.findall(r"ave this as `(\S+)`.*?```\w+\n(.*?)```", guide, re.DOTALL)
    for name, text in files:
        (folder / name).write_text(text)
    steps = re.findall(r"```sh\n(.*?)```", guide.partition("## 5")[0], re.DOTALL)
    variables = {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(folder / "site"), *sys.path]),
    }
    return subprocess.run(
        ["sh", "-ec", "".join(steps).replace("pip install .", INSTALL)],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    return folder, follow(folder, GUIDE)


def test_it_passes(followed):
    folder, done = followed
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"silu +20 +acme +{re.escape(str(folder))}/sdk/lib/libacme.so\n", done.stdout)
    assert re.search(r"\b[1-9]\d* passed, [1-9]\d* declined, 0 failed", done.stdout)


def test_a_kernel_that_misses_the_last_element_fails(followed, tmp_path):
    shutil.copytree(followed[0] / "site", tmp_path / "site")
    installed = GUIDE.replace("pip install .\ninfini link --platform cpu\n", "")
    done = follow(tmp_path, installed.replace("i < count;", "i < count - 1;"))
    assert done.returncode == 1
    assert "silu, slot 20, float32" in done.stdout
