import re
from pathlib import Path

import pytest

from tests.support.processes import run_python

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.slow
def test_a_crash_is_reported_with_its_trial_and_the_run_goes_on(tmp_path):
    code = f"""
        import os, sys
        sys.path.insert(0, {str(SCRIPTS)!r})
        import fuzz

        def run(trial, tally):
            if trial.property == "broken":
                print("crashing in", trial, flush=True)
                os.kill(os.getpid(), 11)
            tally.calls["right"] += fuzz.CALLS_IN_A_TRIAL

        fuzz.trials.run = run
        sys.argv[1:] = "relu --calls 128 --jobs 1".split()
        sys.exit(fuzz.main())
    """
    output, _ = run_python(code, status=1, INFINI_OPS_CACHE_DIR=tmp_path)
    (trial,) = re.findall(r"crashing in (\S+)", output)
    assert f"status -11\nrepeat: make fuzz ARGS='--replay {trial}'" in output
    assert re.search(r"relu +97 +96 +0 +0 +0 +1 ", output)
