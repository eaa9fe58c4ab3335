"""The quick commands of platforms.md run as they are written, and its entry point is valid."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.triton_workers import SLOT, needs_triton
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
PAGE = ROOT / "docs/platforms.md"


def run(command, **variables):
    """Returns what the page's block with this command prints."""
    (block,) = [block for block in blocks(PAGE, "sh") if command in block]
    script = 'infini() { "$PYTHON" -m infini "$@"; }\n' + block
    environment = os.environ | {"PYTHON": sys.executable, **variables}
    return subprocess.check_output(
        ["bash", "-ec", script], env=environment, text=True, stderr=subprocess.STDOUT
    )


def test_the_entry_point_makes_info_look_for_the_plugin(tmp_path):
    (table,), (source,) = blocks(PAGE, "toml"), blocks(PAGE, "python")
    group, entry, module = re.fullmatch(r'.*"(.*)"\]\n(\w+ = "(\w+):.*")\n', table).groups()
    (tmp_path / f"{module}.py").write_text(source)
    folder = tmp_path / f"{module}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert "cannot load torch_acme, the plugin of acme" in run("infini info", PYTHONPATH=path)


@needs_triton
def test_the_interpreter_is_a_slot_that_passes():
    assert re.search(rf"rms_norm +{SLOT} +[1-9]", run("TRITON_INTERPRET=1"))
