"""Which Python libinfiniops starts, for each way that an installer lays out its files.

Each Python here is a script that says nothing, so the library's error names the one that it chose.
"""

import shutil
import sys

import pytest

from infini.cpp import PREFIX
from tests.support import cpp

PYTHON = "python{}.{}".format(*sys.version_info)
PACKAGES, OWN, OTHER = f"lib/{PYTHON}/site-packages", f"bin/{PYTHON}", "other/python3"
SOURCE = """
#include <infini/ops_c.h>
#include <stdio.h>
int main(void) {
  InfiniOpsOperator *mul;
  uint32_t slots;
  if (infini_ops_find("mul", &mul) || infini_ops_slots(mul, 1, &slots)) puts(infini_ops_error());
}
"""


def through_shell(path):
    return f"#!/bin/sh\n'''exec' {path} \"$0\" \"$@\"\n' '''\n"


# Each has the packages' folder, the start of the `infini` command, and the right Python.
LAYOUTS = {
    "copied venv": (PACKAGES, f"#!ROOT/{OTHER}\n", OWN),
    "user": (PACKAGES, f"#!ROOT/{OTHER}\n", OTHER),
    "Debian": (f"lib/{PYTHON}/dist-packages", f"#!ROOT/{OTHER} -s\n", OTHER),
    "lib64, no command": (f"lib64/{PYTHON}/site-packages", "", OWN),
    "moved prefix": (PACKAGES, "#!ROOT/gone/python3\n", OWN),
    "target": ("a/b/c", f"#!ROOT/{OTHER}\n", OTHER),
    "long path": (PACKAGES, through_shell(f"ROOT/{OTHER}"), OTHER),
    "space, pip": (PACKAGES, through_shell('"ROOT/a b/python3"'), "a b/python3"),
    "space, uv": (PACKAGES, through_shell("'ROOT/a b/python3'"), "a b/python3"),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = tmp_path_factory.mktemp("installation") / "main.c"
    source.write_text(SOURCE)
    unplaced = [flag for flag in cpp.LIBRARIES if "rpath" not in flag]
    options = {"compiler": "cc", "standard": "c99", "libraries": unplaced}
    return cpp.build(source.with_suffix(""), source, **options)


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_installers_python_is_started(layout, program, tmp_path):
    packages, command, expected = LAYOUTS[layout]
    libraries = shutil.copytree(PREFIX / "lib", tmp_path / packages / "infini/cpp/prefix/lib")
    for python in (OWN, expected, OTHER):
        write_script(tmp_path / python, "#!/bin/sh\n")
    if command:
        root = tmp_path / packages if layout == "target" else tmp_path
        write_script(root / "bin/infini", command.replace("ROOT", str(tmp_path)))
    if layout == "copied venv":
        (tmp_path / "pyvenv.cfg").touch()
    output = cpp.run(program, LD_LIBRARY_PATH=libraries, INFINI_OPS_PYTHON="").stdout
    assert f" {tmp_path / expected} is not Python" in output
