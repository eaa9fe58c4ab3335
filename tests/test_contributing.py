"""The example operator of CONTRIBUTING.md is as small as promised, and works in every slot."""

import json
import re
from pathlib import Path

from tests.support.processes import run_python
from tests.support.triton_workers import SLOT, needs_triton

GUIDE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text("utf-8")
ADDITIONS = re.findall(r"`src/([\w/]+)\.py`.*?```python\n(.*?)```", GUIDE, re.DOTALL)


def test_it_takes_25_lines_in_three_files():
    assert len(ADDITIONS) == GUIDE.count("```python") <= 4
    assert sum(2 + code.count("\n") for _, code in ADDITIONS) <= 25  # With the blank lines.


@needs_triton
def test_it_passes_the_check_and_has_workloads():
    program = f"""
        import importlib
        from infini import samples
        from infini import cli
        from infini.core.contract import CONTRACTS
        for path, code in {ADDITIONS!r}:
            exec(code, vars(importlib.import_module(path.replace("/", "."))))
        assert samples.has_workloads(CONTRACTS["relu_squared"])
        cli.main(["check", "relu_squared", "--json"])
    """
    cases = json.loads(run_python(program, TRITON_INTERPRET=1)[0])["cases"]
    outcomes = {(case["slot"], case["status"]) for case in cases}
    assert outcomes == {(0, "passed"), (8, "passed"), (SLOT, "passed")}
