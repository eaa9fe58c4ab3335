"""The blocks of linking.md and vendors.md that the tests of linked slots do not already run."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig

import pytest

from infini import cli
from tests.backends.linked.test_guide import GUIDE, follow
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
LINKING = ROOT / "docs/linking.md"


def install_entry_points(folder, toml):
    """Writes what pip makes of the entry points in a `pyproject.toml`."""
    info = folder / "example-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        toml.replace("project.entry-points.", "").replace('"', "")
    )


def shell(script, *paths, **variables):
    variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*paths, *sys.path]))
    command = ["sh", "-ec", script]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def test_the_link_commands_list_the_shipped_providers(capsys):
    """`--build` takes long, and is run by test_command.py and test_cambricon.py."""
    (block,) = blocks(LINKING, "sh")
    for line in [line for line in block.splitlines() if "--build" not in line]:
        assert cli.main(shlex.split(line, comments=True)[1:]) == 0
        assert "silu_and_mul" in capsys.readouterr().out


def test_the_entry_point_of_another_package_is_found(tmp_path):
    install_entry_points(tmp_path, *blocks(LINKING, "toml"))
    (tmp_path / "my_kernels").mkdir()
    declaration = blocks(LINKING, "python")[0].partition("infini.ops")[0]
    (tmp_path / "my_kernels/providers.py").write_text(declaration)
    assert re.search(r"relu +21 ", shell("infini link --platform cpu", tmp_path))


def test_the_vendors_last_steps_prefer_the_slot_and_add_a_chip(tmp_path):
    follow(tmp_path, GUIDE.partition("## 4")[0]).check_returncode()
    page = ROOT / "docs/vendors.md"
    package, platform_entry = blocks(page, "toml")
    provider_entry = re.search(r"\[project\.entry.*?\n\n", package, re.DOTALL)[0]
    install_entry_points(tmp_path, provider_entry + platform_entry)
    with open(tmp_path / "acme_kernels.py", "a") as module:
        print(re.search(r"`(PLATFORM = .*?)`", GUIDE)[1], file=module)
    paths = tmp_path, ROOT / "examples/vendor/src"
    _benchmark, info = blocks(page, "sh")[-1].splitlines()
    printed = shell(info, *paths, ACME_HOME=str(tmp_path / "sdk"))
    assert re.search(r"cpu asks 20, .* for silu", printed)
    assert re.search(r"\bacme +\d", printed)
