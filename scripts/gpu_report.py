"""Tests and times the accelerator at hand and writes one report. It installs nothing.

Triton compiles on one core, so the tests and checks are shared out among processes. They end in
time for the benchmark, which has the device to itself. Whatever is cut short says so.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NEEDED = "torch triton numpy ml_dtypes llvmlite platformdirs rich setuptools pytest hypothesis"
MOST_PROCESSES = 12
SHARE_FOR_TESTS = 0.55
# Row-wise operators at 4096 rows, and attention with the heads of a Llama 3 8B.
ROW_TARGETS = ["--workloads", r"^4096 x \d+(,|$)"]
ATTENTION_TARGETS = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "--workloads", "32/8"]
SURVEY = """
from infini import samples
from infini.backends import REGISTRY
from infini.core import contract, platforms
row = next((row for row in platforms.present() if row is not platforms.CPU), None)
if row:
    print(row.name, *[
        name for name, declared in contract.CONTRACTS.items()
        if samples.has_cases(declared) and REGISTRY.slots(declared, row)
    ])
"""


class Section(NamedTuple):
    title: str
    verdict: str
    """`passed`, `failed` or `cut short`."""
    output: str


def run_together(commands: dict[str, list[str]], deadline: float) -> list[Section]:
    """Each command is the arguments of a Python."""
    started = []
    for title, arguments in commands.items():
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115 - It is closed below.
        streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)
        started.append((title, process, output))
    sections = []
    try:
        for title, process, output in started:
            try:
                status = process.wait(max(deadline - time.monotonic(), 0))
                verdict = "failed" if status else "passed"
            except subprocess.TimeoutExpired:
                verdict = "cut short"
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            sections.append(Section(title, verdict, output.read().strip()))
            print(f"{title}: {verdict}", flush=True)
    finally:
        for _, process, output in started:
            output.close()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return sections


def make_importable(folder: Path) -> None:
    """Builds the launcher in place, away from pyproject.toml, which needs a recent setuptools."""
    (folder / "src").symlink_to(ROOT / "src")
    command = [sys.executable, str(ROOT / "setup.py"), "-q", "build_ext", "--build-lib", "src"]
    subprocess.run(command, cwd=folder, check=True)
    version = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[0]
    record = folder / f"infini_ops-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: infini-ops\nVersion: {version}\n")
    paths = [ROOT / "src", folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))


def proofs(platform: str, operators: list[str]) -> dict[str, list[str]]:
    suite = ["tests/backends/triton/test_on_device.py", "tests/backends/test_cases.py"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "--devices", platform, "-k", platform]
    commands = {"suite": [*pytest, "-m", "smoke or on_device", *suite]}
    count = min(max(len(os.sched_getaffinity(0)) - 1, 1), MOST_PROCESSES, len(operators))
    for part in range(count):
        check = ["-m", "infini", "check", "--device", platform, *sorted(operators)[part::count]]
        commands[f"check {part + 1} of {count}"] = check
    return commands


def report(platform: str, operators: list[str], start: float, seconds: float) -> list[Section]:
    sections = run_together(proofs(platform, operators), start + SHARE_FOR_TESTS * seconds)
    bench = ["-m", "infini", "bench", "--device", platform]
    for title, flags in (
        ("bench, attention beside SDPA", ATTENTION_TARGETS),
        ("bench, 4096 rows", ROW_TARGETS),
        ("bench, every workload while time remains", ["--no-compile"]),
    ):
        sections += run_together({title: [*bench, *flags]}, start + seconds)
    return sections


def write(sections: list[Section], platform: str, path: Path) -> bool:
    """Whether all is well. The last section is there only to use the time that is left."""
    rows = [f"| {section.title} | {section.verdict} |" for section in sections]
    bodies = [f"\n## {section.title}\n\n```text\n{section.output}\n```" for section in sections]
    lines = [f"# InfiniOps on {platform}\n", "| Step | Verdict |", "| --- | --- |", *rows, *bodies]
    path.write_text("\n".join(lines) + "\n")
    *required, last = sections
    return all(section.verdict == "passed" for section in required) and last.verdict != "failed"


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=465, help="for everything (default: 465)")
    options = parser.parse_args()
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
    os.environ.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as folder:
        make_importable(Path(folder))
        found = subprocess.check_output([sys.executable, "-c", SURVEY], text=True).splitlines()
        if not found:
            sys.exit("torch finds no accelerator here")
        platform, *operators = found[-1].split()
        os.environ.setdefault("OMP_NUM_THREADS", "2")  # For the references, in many processes.
        sections = report(platform, operators, start, options.seconds)
    is_well = write(sections, platform, options.output)
    print(f"wrote {options.output}")
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
