"""Running code in a fresh Python, for what happens at import, at a fork or on disk."""

import os
import subprocess
import sys
import textwrap


def start_python(code, *flags, **variables):
    code = textwrap.dedent(code)
    if "torch" in code:  # As in conftest.py, or collections would take a sixth of the time.
        code = f"import gc; gc.set_threshold(50_000)\n{code}"
    return subprocess.Popen(
        [sys.executable, *flags, "-c", code],
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """Standard output and standard error. A hang is a failure."""
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output.strip(), errors


def run_python(code, *flags, status=0, **variables):
    return finish(start_python(code, *flags, **variables), status)


WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"
"""Makes the code that follows see an installation without torch."""
