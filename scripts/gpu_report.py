"""Tests and times the accelerator at hand and writes one report. It installs nothing.

Triton compiles on one core, so the tests and checks are shared out among processes. They end in
time for the benchmark, which has the device to itself. Whatever is cut short says so.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NEEDED = "torch triton numpy ml_dtypes llvmlite rich typing_extensions setuptools pytest hypothesis"
"""platformdirs is not, since the cache's folder is named. Nor is pyelftools, without which the
providers in shared libraries are inactive."""
MOST_PROCESSES = 16
SHARE_FOR_TESTS = 0.65
LINES_OF_A_FAILURE = 12
SMOKE_CASES = "tests/backends/test_cases.py"
WHILE_TIME_REMAINS = "bench, every workload while time remains"
BENCHMARKS = {
    # With the heads of a Llama 3 8B.
    "bench, attention beside SDPA": [
        *("flash_attn_varlen_func", "flash_attn_with_kvcache"),
        *("--workloads", "32/8"),
    ],
    "bench, 4096 rows": ["--workloads", r"^4096 x \d+(,|$)"],
    WHILE_TIME_REMAINS: ["--no-compile"],
}
SURVEY = """
from infini import samples
from infini.backends import REGISTRY
from infini.core import contract, platforms
row = next((row for row in platforms.present() if row is not platforms.CPU), None)
if row:
    print("found", row.name, *[
        name for name, declared in sorted(contract.CONTRACTS.items())
        if samples.has_cases(declared) and REGISTRY.slots(declared, row)
    ])
"""

Commands = dict[str, list[str]]
"""The arguments of a Python, by the title of its section."""


class Section(NamedTuple):
    title: str
    verdict: str
    """`passed`, `failed` or `cut short`."""
    seconds: float
    output: str


class Step:
    """A running command. It leads a process group, so that its compilers end with it."""

    def __init__(self, title: str, arguments: list[str], output: IO[str]) -> None:
        self._title, self._output, self._start = title, output, time.monotonic()
        streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        command = [sys.executable, "-u", *arguments]
        self.process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def finish(self) -> Section:
        status = self.process.poll()
        self.stop()
        self._output.seek(0)
        verdict = "cut short" if status is None else "failed" if status else "passed"
        seconds = time.monotonic() - self._start
        return Section(self._title, verdict, seconds, self._output.read().strip())


def run(commands: Commands, at_once: int, deadline: float) -> Iterator[Section]:
    """Yields each command's section as it ends."""
    waiting, running = list(commands.items()), []
    with contextlib.ExitStack() as stack:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                running.append(Step(*waiting.pop(0), output))
                stack.callback(running[-1].stop)
            time.sleep(0.05)
            for step in [step for step in running if step.process.poll() is not None]:
                running.remove(step)
                yield step.finish()
        yield from [step.finish() for step in running]
    for title, _ in waiting:
        yield Section(title, "cut short", 0, "There was no time to start it.")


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
    if not os.environ.get("INFINI_OPS_CACHE_DIR", "").strip():
        os.environ["INFINI_OPS_CACHE_DIR"] = str(folder / "cache")


def files_for_a_device() -> list[str]:
    """They are found by their text, since other test files import packages that may be missing."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = (file for file in files if re.search(r"\bmark\.on_device\b", file.read_text("utf-8")))
    return [str(file.relative_to(ROOT)) for file in marked]


def proofs(platform: str, operators: list[str]) -> Commands:
    """An illegal access spoils all later work in its process, so each operator has its own."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rs", "-p", "no:cacheprovider"]
    pytest += ["--devices", platform, "-m"]
    commands = {file: [*pytest, "on_device", file] for file in files_for_a_device()}
    commands["smoke cases"] = [*pytest, "smoke", SMOKE_CASES]
    for name in operators:
        commands[f"check {name}"] = ["-m", "infini", "check", "--device", platform, name]
    return commands


def benchmarks(platform: str) -> Commands:
    bench = ["-m", "infini", "bench", "--device", platform]
    return {title: [*bench, *flags] for title, flags in BENCHMARKS.items()}


def is_well(section: Section) -> bool:
    may_be_cut_short = section.title == WHILE_TIME_REMAINS
    return section.verdict == "passed" or (section.verdict == "cut short" and may_be_cut_short)


def write(sections: list[Section], titles: list[str], platform: str, path: Path) -> None:
    """`titles` has every step, so that a report whose run was killed shows what it lacks."""
    ended = {section.title: section for section in sections}
    rows = [
        f"| {title} | {ended[title].verdict} | {ended[title].seconds:.0f} |"
        if title in ended
        else f"| {title} | not finished | |"
        for title in titles
    ]
    heading = [f"# InfiniOps on {platform}\n", "| Step | Verdict | Seconds |", "| --- " * 3 + "|"]
    bodies = [f"\n## {t}\n\n```text\n{ended[t].output}\n```" for t in titles if t in ended]
    path.write_text("\n".join([*heading, *rows, *bodies]) + "\n", "utf-8")


def report(platform: str, operators: list[str], options: argparse.Namespace, start: float) -> bool:
    """Whether all is well."""
    tests, timings = (
        {title: command for title, command in commands.items() if options.steps.search(title)}
        for commands in (proofs(platform, operators), benchmarks(platform))
    )
    titles, sections = [*tests, *timings], []
    if not titles:
        sys.exit(f"--steps: no step's title matches {options.steps.pattern!r}")
    write(sections, titles, platform, options.output)
    cores = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    share = SHARE_FOR_TESTS if timings else 1
    for commands, at_once, seconds in (
        (tests, cores, share * options.seconds),
        (timings, 1, options.seconds),
    ):
        with contextlib.closing(run(commands, at_once, start + seconds)) as ending:
            for section in ending:
                sections.append(section)
                write(sections, titles, platform, options.output)
                print(f"{section.title}: {section.verdict}", flush=True)
                if section.verdict == "failed":
                    for line in section.output.splitlines()[-LINES_OF_A_FAILURE:]:
                        print(f"    {line[:200]}", flush=True)
    passed = sum(section.verdict == "passed" for section in sections)
    print(f"{passed} of {len(sections)} steps passed; wrote {options.output}")
    return all(map(is_well, sections))


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-report.md"))
    add("--seconds", type=float, default=540, help="for everything (default: 540)")
    add("--steps", type=re.compile, default="", metavar="REGEX", help="only those of such titles")
    options = parser.parse_args()
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
    # The steps are in sessions of their own, and would outlive a signal that only ended this one.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # For the references, in many processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's may be slow or broken.
    with tempfile.TemporaryDirectory() as folder:
        make_importable(Path(folder))
        survey = subprocess.check_output([sys.executable, "-c", SURVEY], text=True)
        if not (found := re.search(r"^found (.*)", survey, re.M)):
            sys.exit("torch finds no accelerator here")
        platform, *operators = found[1].split()
        return int(not report(platform, operators, options, start))


if __name__ == "__main__":
    sys.exit(main())
