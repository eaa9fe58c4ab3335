"""A short run of scripts/soak.py, and then one with a leak."""

from pathlib import Path

import pytest

from tests.support.processes import run_python


@pytest.mark.slow
def test_calls_leak_nothing_and_a_leak_is_noticed():
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1] / "scripts")!r})
        import soak
        sys.argv[1:] = ["--calls", "50000"]
        soak.main()

        kept, silu = [], soak.ops.silu
        soak.ops.silu = lambda x: kept.append((x, silu(x)))
        sys.argv[1:] = ["--calls", "300", "--only", "NumPy, returning"]
        soak.main()
    """
    output, errors = run_python(code, status=1)
    assert output.count(" calls of ") == 2, output
    assert errors == "leaked: allocated blocks, references to arguments, references to constants\n"
