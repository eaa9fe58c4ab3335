"""Building and running C and C++ programs against the installed prefix."""

import os
import subprocess

from infini.cpp import PREFIX

COMPILER = os.environ.get("CXX", "c++")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
INCLUDE = [f"-I{PREFIX}/include"]
LIBRARIES = [f"-L{PREFIX}/lib", "-linfiniops", "-linfinirt", f"-Wl,-rpath,{PREFIX}/lib"]


def run(*command, status=0, **variables):
    """Returns the finished process. A hang is a failure."""
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=240,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def build(program, *sources_and_flags, compiler=COMPILER, standard="c++17", libraries=LIBRARIES):
    flags = [f"-std={standard}", *WARNINGS, *INCLUDE, "-pthread"]
    run(compiler, *flags, *sources_and_flags, "-o", program, *libraries)
    return program
