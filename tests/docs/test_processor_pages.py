"""The quick commands of processors.md and reliability.md run as they are written."""

import os
import platform
import re
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow


def run_first_block(page):
    """Returns what each of its commands prints."""
    prelude = 'infini() { "$PYTHON" -m infini "$@"; }\n'
    environment = os.environ | {"PYTHON": sys.executable}
    return [
        subprocess.check_output(["bash", "-c", prelude + line], env=environment, text=True)
        for line in blocks(ROOT / "docs" / page, "sh")[0].splitlines()
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the page caps the target at AVX2")
def test_the_target_is_shown_and_capped():
    _, capped = run_first_block("processors.md")
    assert re.search(r"\b(avx2|x86-64)\b", capped)
    assert "avx512" not in capped


def test_an_operator_is_checked():
    (printed,) = run_first_block("reliability.md")
    assert re.search(r"[1-9]\d* passed, \d+ declined, 0 failed", printed)
