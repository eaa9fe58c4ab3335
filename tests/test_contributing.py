"""The example operator of CONTRIBUTING.md works as the guide promises, from its code alone."""

import json
import re
from pathlib import Path

from infini import samples
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from tests.support.processes import run_python
from tests.support.triton_workers import SLOT, needs_triton

GUIDE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text("utf-8")
ADDITIONS = re.findall(r"`src/([\w/]+)\.py`.*?```python\n(.*?)```", GUIDE, re.DOTALL)


def run_with_the_example(code, additions=ADDITIONS, **options):
    program = f"""
        import importlib
        for path, addition in {additions!r}:
            exec(addition, vars(importlib.import_module(path.replace("/", "."))))
        {code}
    """
    return run_python(program, **options)[0]


@needs_triton
def test_it_passes_its_familys_cases_in_every_slot():
    code = "from infini import cli; cli.main(['check', 'relu_squared', '--json'])"
    cases = json.loads(run_with_the_example(code, TRITON_INTERPRET=1))["cases"]
    outcomes = {(case["slot"], case["status"]) for case in cases}
    assert outcomes == {(0, "passed"), (8, "passed"), (SLOT, "passed")}


def test_the_declaration_alone_gives_a_function_gradients_and_its_familys_workloads():
    code = """
        import torch
        from infini import ops, samples
        from infini.core import contract, dtypes
        input = torch.tensor([-2.0, 3.0], requires_grad=True)
        out = ops.relu_squared(input)
        out.sum().backward()
        print(out.tolist(), input.grad.tolist())
        for workload in samples.workloads(contract.CONTRACTS["relu_squared"], dtypes.float32):
            print(workload.label)
    """
    values, *labels = run_with_the_example(code, ADDITIONS[:1]).splitlines()
    assert values == "[0.0, 9.0] [0.0, 6.0]"
    assert labels
    assert labels == [each.label for each in samples.workloads(CONTRACTS["silu"], dtypes.float32)]
