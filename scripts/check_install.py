"""Installs the project into empty venvs outside the checkout, and uses it there.

Each venv first gets no extra, and then `models` alone. The wheel's then gets torch and the vendor's
package of the examples. `git` installs the last commit.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "sdist", "git")
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
VARIABLES["CXX"] = "/bin/false"  # Installing needs no C++ compiler.
BUILD_PRODUCT = re.compile(r"\.(so|o|pyc)$|/include/base/|/include/infini/ops/operators\.h$")


def run(*command: object, folder: Path, **variables: str) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=VARIABLES | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}failed: {' '.join(done.args)}")
    return done.stdout


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as archive:
        if products := list(filter(BUILD_PRODUCT.search, archive.getnames())):
            sys.exit(f"the sdist holds build products, such as {products[0]}")


def address(source: str, folder: Path) -> str:
    if source == "git":
        # An older pip refuses such a URL with no host.
        return ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    if not (folder / "dist").exists():  # This builds the sdist, and the wheel from that.
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, folder=folder)
        check_sdist(*(folder / "dist").glob("*.tar.gz"))
    (path,) = (folder / "dist").glob("*.whl" if source == "wheel" else "*.tar.gz")
    return path.as_uri()


def check(source: str, folder: Path) -> None:
    venv.create(folder / source, symlinks=True)
    python = folder / source / "bin/python"
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
    use = (python, "-I", ROOT / "scripts/use_install.py")
    run(*install, f"infini-ops @ {address(source, folder)}", folder=folder)
    run(*use, folder=folder)
    run(*install, f"infini-ops[models] @ {address(source, folder)}", folder=folder)
    run(*use, "--models", folder=folder)
    print(f"{source}: works with no extra, and with `models` alone")
    if source == "wheel":
        check_vendor(install, python.with_name("infini"), folder)


def check_vendor(install: tuple[object, ...], command: Path, folder: Path) -> None:
    """Each of its providers has to pass some cases, and to fail none."""
    package = shutil.copytree(ROOT / "examples/vendor", folder / "vendor")
    variables = {"CXX": os.environ.get("CXX", "c++"), "INFINI_OPS_CACHE_DIR": f"{folder}/cache"}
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
    with tempfile.TemporaryDirectory() as folder:
        for source in [only] if only else SOURCES:
            check(source, Path(folder))


if __name__ == "__main__":
    main()
