"""Runs this checkout in an AArch64 Python, under QEMU. The arguments are that Python's.

    python scripts/aarch64.py -m pytest tests/jit/test_math.py
    python scripts/aarch64.py --cpu cortex-a53 -m infini info

Python, its packages and a cross-compiled copy of the checkout are kept in `AARCH64_FOLDER`, by
default `~/.cache/infini-aarch64`. Commands run in the copy, which is brought up to date first.
"""

import argparse
import compileall
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FOLDER = Path(os.environ.get("AARCH64_FOLDER") or "~/.cache/infini-aarch64").expanduser().absolute()
# With the version that runs this script, pip's bytecode serves the emulated Python too.
VERSION = "{}.{}".format(*sys.version_info)
PYTHON = FOLDER / f"python-{VERSION}"
LLVMLITE = metadata.version("llvmlite")  # With one version, either Python can compile a kernel.
PACKAGES = FOLDER / f"packages-{VERSION}-{LLVMLITE}"
COPY = FOLDER / f"checkout-{hashlib.sha256(f'{ROOT} {VERSION}'.encode()).hexdigest()[:8]}"
BIN = COPY / ".venv/bin"

CPUS = {
    "cortex-a53": "cortex-a53",
    "neoverse-n1": "neoverse-n1",
    # No kernel uses SVE, and QEMU is slow at both that and pointer authentication.
    "max": "max,sve=off,pauth=off",
}
TOOLS = {
    "qemu-aarch64": "Debian's qemu-user",
    "aarch64-linux-gnu-gcc": "Debian's gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    "micromamba": "it from https://mamba.readthedocs.io",
    "git": "Debian's git",
}
# PyPI's later builds for AArch64 come with gigabytes of CUDA.
TORCH = "torch==2.10.0"
# pip would judge torch's requirements by the host's architecture, so they are listed here.
TORCH_NEEDS = ["filelock", "fsspec", "jinja2", "networkx", "sympy"]
TESTS_NEED = ["gguf", "hypothesis", "mpmath", "pytest", "setuptools"]

# The kernel cannot start an AArch64 program by itself, so each one stands behind a script.
EMULATE = "exec qemu-aarch64 -L /usr/aarch64-linux-gnu"
COMPILE = """\
{compiler} "$@" || exit
for word; do
    case $word in -c | -shared | -E | -S) exit ;; esac
    [ "$previous" = -o ] && program=$word
    previous=$word
done
[ -f "$program" ] || exit 0
mv "$program" "$program.aarch64"
printf '#!/bin/sh\\n%s "$0.aarch64" "$@"\\n' '{emulate}' >"$program"
chmod +x "$program"
"""


def run(*command, **options):
    if status := subprocess.run(list(map(str, command)), **options).returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed with status {status}")


def write_script(path, text):
    """A script that is running is left alone."""
    text = f"#!/bin/sh\n{text}"
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def write_python(path):
    """With the script's own name as argv[0], it is `sys.executable`, so children work."""
    real = shlex.quote(f"{PYTHON}/bin/python{VERSION}")
    write_script(path, f'{EMULATE} -0 "$0" {real} "$@"\n')


def make_once(folder, launcher, commands):
    """Starts anew if the commands have changed, or did not finish the last time."""
    stamp, recipe = folder / ".made-by", repr(commands)
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Installing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        for command in commands:
            run(*launcher, *command, stdout=sys.stderr)
        stamp.write_text(recipe)


def install():
    create = ["create", "--quiet", "--yes", "--platform=linux-aarch64"]
    create += ["--override-channels", "--channel=conda-forge", f"--prefix={PYTHON}"]
    make_once(PYTHON, ["micromamba"], [[*create, f"python={VERSION}", "libgomp", "libstdcxx"]])
    write_python(PYTHON / "bin/emulated-python")

    pip = ["install", "--quiet", "--only-binary=:all:", f"--target={PACKAGES}"]
    pip += [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 35)]
    pip += ["--platform=manylinux2014_aarch64", "--no-warn-conflicts", "--root-user-action=ignore"]
    wanted = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["models"]]
    wanted += [f"llvmlite=={LLVMLITE}", *TORCH_NEEDS, *TESTS_NEED]
    make_once(
        PACKAGES,
        [sys.executable, "-m", "pip", "--quiet"],
        [[*pip, *wanted], [*pip, "--no-deps", TORCH]],
    )


def copy_checkout():
    """Our libraries have no architecture in their names, so each build needs a tree of its own."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    names = {name for name in names if (ROOT / name).is_file()}
    record = COPY / ".copied"
    for name in set(record.read_text().split("\0") if record.exists() else ()) - names:
        (COPY / name).unlink(missing_ok=True)
    for name in names:
        source, copy = ROOT / name, COPY / name
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    record.write_text("\0".join(names))
    compileall.compile_dir(COPY / "src", quiet=2)
    return sorted(names)


def make_venv():
    write_python(BIN / "python")
    write_script(BIN / "infini", f'exec {shlex.quote(str(BIN))}/python -m infini "$@"\n')
    for name, compiler in (("cc", "gcc"), ("c++", "g++")):
        compiler = f"aarch64-linux-gnu-{compiler}"
        write_script(BIN / name, COMPILE.format(compiler=compiler, emulate=EMULATE))
    (BIN.parent / "pyvenv.cfg").write_text(f"home = {PYTHON}/bin\n")
    site = BIN.parent / f"lib/python{VERSION}/site-packages"
    record = site / f"infini_ops-{PROJECT['version']}.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Name: {name}\nVersion: {version}\n".format_map(PROJECT))
    (site / "paths.pth").write_text(f"{COPY}/src\n{PACKAGES}\n")


def build(names):
    inputs = [n for n in names if n.startswith("src/infini/cpp/") or n.endswith((".c", ".h"))]
    inputs = [COPY / name for name in ("setup.py", *inputs)]
    stamp = COPY / ".built"
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Building {COPY}", file=sys.stderr)
    for library in list(COPY.glob("src/**/*.so")):
        library.unlink()
    # Python's own flags name the folders of conda's compiler.
    compiler = {"CC": "aarch64-linux-gnu-gcc", "LDSHARED": "aarch64-linux-gnu-gcc -shared"}
    command = [BIN / "python", "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    run(*command, cwd=COPY, env=variables("cortex-a53") | compiler, stdout=sys.stderr)
    stamp.write_text(digest)


def set_up():
    if missing := [
        f"{tool} is missing: install {source}."
        for tool, source in TOOLS.items()
        if not shutil.which(tool)
    ]:
        sys.exit("\n".join(missing))
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        install()
        names = copy_checkout()
        make_venv()
        build(names)


def variables(cpu):
    """The environment of an emulated process, which its children inherit."""
    foreign = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "CC", "CXX")
    return {name: value for name, value in os.environ.items() if name not in foreign} | {
        "QEMU_CPU": CPUS[cpu],
        "INFINI_OPS_CACHE_DIR": os.environ.get("INFINI_OPS_CACHE_DIR") or f"{FOLDER}/kernels",
        # See tests/aarch64/native_llvm.py.
        "HOST_PYTHON": sys.executable,
        "HOST_CHECKOUT": str(ROOT),
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--cpu", choices=CPUS, default="neoverse-n1", help="default: %(default)s")
    # Only a leading option is ours.
    ours = {"--cpu": 2, "--help": 1, "-h": 1}.get(sys.argv[1], 0) if sys.argv[1:] else 0
    cpu = parser.parse_args(sys.argv[1 : 1 + ours]).cpu
    set_up()
    os.chdir(COPY)
    os.execve(BIN / "python", [BIN / "python", *sys.argv[1 + ours :]], variables(cpu))


if __name__ == "__main__":
    main()
