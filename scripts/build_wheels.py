"""Builds the sdist, and manylinux wheels from it, with no container.

The compiler is this machine's GCC, or for another processor a cross compiler such as Debian's
`gcc-aarch64-linux-gnu`. micromamba fetches the Pythons and an old glibc to link with.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GLIBC = "2.28"  # The wheels of NumPy and llvmlite ask for 2.27 or 2.28.
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
SYSROOTS = {"x86_64": "sysroot_linux-64", "aarch64": "sysroot_linux-aarch64"}
BUILD_PRODUCT = re.compile(r"\.(so|o|pyc)$|/include/base/|/include/infini/ops/operators\.h$")
# These would bring this machine's code, paths or instructions into a wheel.
LOCAL = re.compile(r"(CPP|LD)FLAGS|(C|C_INCLUDE_|LD_RUN_|LIBRARY_|PYTHON)PATH")
VARIABLES = {name: value for name, value in os.environ.items() if not LOCAL.fullmatch(name)}


def run(*command: object, folder: Path, **variables: str) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=VARIABLES | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}failed: {shlex.join(done.args)}")
    return done.stdout


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"this needs {' and '.join(missing)} on the PATH")


def compiler(machine: str) -> str:
    return "gcc" if machine == platform.machine() else f"{machine}-linux-gnu-gcc"


def sysroot(environment: Path, machine: str) -> Path:
    return environment / f"{machine}-conda-linux-gnu/sysroot"


def make_environment(version: str, machines: list[str], scratch: Path) -> Path:
    """It has a Python that runs here, and each processor's glibc."""
    environment = scratch / f"python{version}"
    packages = [f"python={version}", "pip", "libstdcxx"]
    packages += [f"{SYSROOTS[machine]}={GLIBC}" for machine in machines]
    create = ("micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge")
    run(*create, "--prefix", environment, *packages, folder=scratch)
    return environment


def make_tools(scratch: Path) -> Path:
    venv.create(scratch / "tools", symlinks=True, with_pip=True)
    python = scratch / "tools/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", "auditwheel>=6.8", "build", folder=scratch)
    return python


def build_sdist(tools: Path, scratch: Path) -> Path:
    run(tools, "-m", "build", "--sdist", "--outdir", scratch / "sdist", ROOT, folder=scratch)
    (path,) = (scratch / "sdist").iterdir()
    with tarfile.open(path) as archive:
        if products := list(filter(BUILD_PRODUCT.search, archive.getnames())):
            sys.exit(f"the sdist holds build products, such as {products[0]}")
    return path


def toolchain(environment: Path, machine: str) -> dict[str, str]:
    """Variables for setuptools, in place of the flags that Python was built with.

    Python's and NumPy's headers are this processor's, which give the same code on both.
    """
    gcc, root = compiler(machine), sysroot(environment, machine)
    own_headers = run(gcc, "-print-file-name=include", folder=environment).strip()
    # Debian's cross compilers would search their own glibc before the sysroot.
    headers = ["-nostdinc", "-isystem", own_headers, "-isystem", f"{root}/usr/include"]
    # A function that this glibc lacks would get no version, and so escape auditwheel.
    checks = ["-Werror=implicit-function-declaration"]
    libraries = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64"]
    ask = "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))"
    suffix = run(environment / "bin/python", "-I", "-c", ask, folder=environment).strip()
    return {
        "CC": gcc,
        "CFLAGS": shlex.join(["-DNDEBUG", *headers, *checks]),
        "LDSHARED": shlex.join([gcc, "-shared", *libraries]),
        "SETUPTOOLS_EXT_SUFFIX": suffix.replace(platform.machine(), machine),
    }


def build_wheel(sdist: Path, environment: Path, machine: str, tools: Path, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{machine}"
    # Given the archive itself, pip would answer from its cache for the second processor.
    run("tar", "--extract", "--file", sdist, folder=folder)
    (source,) = folder.iterdir()
    pip = (environment / "bin/python", "-I", "-m", "pip", "wheel", "--no-deps", source)
    setting = f"--config-settings=--build-option=--plat-name={tag}"
    run(*pip, setting, folder=folder, TMPDIR=str(folder), **toolchain(environment, machine))
    (wheel,) = folder.glob(f"*-{tag}.whl")
    audit(wheel, machine, tools, scratch)
    return wheel


def audit(wheel: Path, machine: str, tools: Path, scratch: Path) -> None:
    show = (tools, "-m", "auditwheel", "show", "--json", wheel)
    tag = json.loads(run(*show, folder=scratch))["overall_tag"]
    oldest = re.fullmatch(rf"manylinux_2_(\d+)_{machine}", tag)
    if not oldest or int(oldest[1]) > int(GLIBC.removeprefix("2.")):
        sys.exit(f"auditwheel finds {wheel.name} fit only for {tag}")
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if os.fsencode(scratch) in archive.read(name):
                sys.exit(f"{name} in {wheel.name} has a path of this machine, in {scratch}")
    print(f"{wheel.name}: auditwheel finds it fit for {tag}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--python", nargs="+", choices=PYTHONS, default=PYTHONS)
    parser.add_argument("--machine", nargs="+", choices=SYSROOTS, default=list(SYSROOTS))
    options = parser.parse_args()
    require("micromamba", *map(compiler, options.machine))
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tools = make_tools(scratch)
        sdist = build_sdist(tools, scratch)
        shutil.copy(sdist, options.folder)
        for version in options.python:
            environment = make_environment(version, options.machine, scratch)
            for machine in options.machine:
                wheel = build_wheel(sdist, environment, machine, tools, scratch)
                shutil.copy(wheel, options.folder)


if __name__ == "__main__":
    main()
