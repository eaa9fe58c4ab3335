"""Installs the project into empty venvs outside the checkout, and uses it there.

Each venv first gets no extra, and then `models` alone. The wheel is the portable one. It is first
tried on a bare system, and its venv later gets torch and the vendor's package of the examples.
`git` installs the last commit.
"""

import argparse
import json
import platform
import shutil
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from bare_install import check_bare
from build_wheels import ROOT, build_sdist, build_wheel, make_environment, make_tools, require, run

SOURCES = ("wheel", "sdist", "git")


def address(source: str, folder: Path) -> str:
    if source == "git":
        # An older pip refuses such a URL with no host.
        return ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    if source == "wheel":
        require("micromamba", "bwrap", "gcc")
    tools = make_tools(folder)
    sdist = build_sdist(tools, folder)
    if source == "sdist":
        return sdist.as_uri()
    environment = make_environment(sysconfig.get_python_version(), [platform.machine()], folder)
    wheel = build_wheel(sdist, environment, platform.machine(), tools, folder)
    check_bare(wheel, environment, folder)
    return wheel.as_uri()


def check(source: str, folder: Path) -> None:
    url = address(source, folder)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
    use = (python, "-I", ROOT / "scripts/use_install.py")
    # Installing needs no C++ compiler.
    run(*install, f"infini-ops @ {url}", folder=folder, CXX="/bin/false")
    run(*use, folder=folder)
    run(*install, f"infini-ops[models] @ {url}", folder=folder, CXX="/bin/false")
    run(*use, "--models", folder=folder)
    print(f"{source}: works with no extra, and with `models` alone")
    if source == "wheel":
        check_vendor(install, python.with_name("infini"), folder)


def check_vendor(install: tuple[object, ...], command: Path, folder: Path) -> None:
    """Each of its providers has to pass some cases, and to fail none."""
    package = shutil.copytree(ROOT / "examples/vendor", folder / "vendor")
    variables = {"INFINI_OPS_CACHE_DIR": f"{folder}/cache"}
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    run(*install, package, torch, folder=folder, **variables)
    for device, operators in {"cpu": "silu", "acme": "hardswish relu rms_norm silu"}.items():
        check = (command, "check", "--json", f"--device={device}", *operators.split())
        cases = json.loads(run(*check, folder=folder, **variables))["cases"]
        passed = {(case["operator"], case["slot"]) for case in cases if case["status"] == "passed"}
        if missing := {(name, slot) for name in operators.split() for slot in (8, 20)} - passed:
            sys.exit(f"on {device}, no case passes in these slots: {sorted(missing)}")
    print("wheel: the vendor's package passes `infini check`")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SOURCES)
    only = parser.parse_args().only
    for source in [only] if only else SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            check(source, Path(folder))


if __name__ == "__main__":
    main()
