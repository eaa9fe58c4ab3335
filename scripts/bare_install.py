"""Installs wheels on a system that has only Python and the oldest glibc that their tag admits.

bubblewrap makes that system. It has no compiler, headers, OpenMP, shell or network.
"""

import argparse
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from build_wheels import GLIBC, ROOT, make_environment, require, run, sysroot


def make_root(environment: Path, root: Path) -> None:
    """Python's `lib` also stands for the system's: it has libstdc++, libgcc_s and libz."""
    unwanted = shutil.ignore_patterns("libgomp*", "site-packages")
    shutil.copytree(environment / "lib", root / "usr/lib", True, unwanted, os.link)
    shutil.copytree(sysroot(environment, platform.machine()) / "lib64", root / "lib64", True)
    (root / "usr/bin").mkdir()
    shutil.copy(environment / "bin/python", root / "usr/bin")
    (root / "usr/lib64").symlink_to("lib")
    (root / "lib").symlink_to("lib64")


def sandbox(root: Path) -> list[object]:
    command = ["bwrap", "--unshare-net", "--die-with-parent", "--bind", root, "/", "--chdir", "/"]
    command += ["--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys", "--tmpfs", "/tmp"]
    for name in ("scripts", "src"):
        command += ["--ro-bind", ROOT / name, f"/checkout/{name}"]
    return [*command, "--clearenv", "--setenv", "HOME", "/tmp", "--setenv", "PATH", "/usr/bin"]


def download(environment: Path, requirement: str, folder: Path) -> None:
    newest = int(GLIBC.removeprefix("2."))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, newest + 1))]
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    pip = (environment / "bin/python", "-I", "-m", "pip", "download", "--only-binary=:all:")
    folder.mkdir()
    run(*pip, *platforms, requirement, folder=folder)


def check_bare(wheel: Path, environment: Path, scratch: Path) -> None:
    """The environment is from `make_environment`, and has the wheel's Python."""
    root = Path(tempfile.mkdtemp(dir=scratch))
    make_root(environment, root)
    download(environment, f"{wheel}[models]", root / "wheels")
    inside, python = sandbox(root), "/venv/bin/python"
    run(*inside, "python", "-m", "venv", "/venv", folder=root)
    install = ("pip", "install", "--no-compile", "--no-index", "--find-links=/wheels")
    use = (python, "-I", "/checkout/scripts/use_install.py", f"--bare={GLIBC}")
    run(*inside, python, "-m", *install, "infini-ops", folder=root)
    run(*inside, *use, folder=root)
    run(*inside, python, "-m", *install, "infini-ops[models]", folder=root)
    run(*inside, *use, "--models", folder=root)
    shutil.rmtree(root)
    print(f"{wheel.name}: works on glibc {GLIBC} with no compiler, headers or libgomp", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path, help="of this processor")
    wheels = parser.parse_args().wheels
    require("micromamba", "bwrap")
    for wheel in wheels:
        if not (tag := re.search(rf"-cp3(\d+)-manylinux\w+_{platform.machine()}\.whl", wheel.name)):
            sys.exit(f"{wheel} is not a manylinux wheel for {platform.machine()}")
        with tempfile.TemporaryDirectory() as name:
            environment = make_environment(f"3.{tag[1]}", [platform.machine()], Path(name))
            check_bare(wheel.resolve(), environment, Path(name))


if __name__ == "__main__":
    main()
