"""Runs the properties in tests/properties for long, on the native operators and on our parsers.

A fault is printed with the command that repeats it, also if it crashed or hung its worker.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import resource
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from random import Random

from rich.console import Console
from rich.table import Table

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or each worker spins on the others' cores.

import torch

from infini.core import settings
from tests.properties import trials
from tests.properties.parsers import PARSERS
from tests.properties.trials import CALLS_IN_A_TRIAL, OPERATORS, Tally, Trial

TRIALS_OF_A_STYLE = 128
"""Enough that calls, not compiles, take most of the time."""
BROKEN_STYLES = 4
"""A broken call that is still legal often needs a new kernel, so these styles come again."""
VOLUMES = (8,) * 8 + (60,) * 20 + (400,) * 40 + (2500,) * 24 + (20_000,) * 7 + (250_000,)
CALLS_PER_TEXT = 10
PATIENCE_SECONDS = 300
WORKER_BYTES = 6 << 30
OUTCOMES = ("right", "ill-conditioned", "unspecified", "refused", "faults")


def batches(names, calls, seed):
    """Lists of trials in one style. Three in four are of valid calls."""
    operators = [name for name in names if name not in PARSERS]
    chance, left = Random(seed), -(-calls // (CALLS_IN_A_TRIAL * max(len(operators), 1)))
    size = min(TRIALS_OF_A_STYLE, -(-left // 4))
    for turn in itertools.takewhile(
        lambda turn: operators and turn * size < left, itertools.count()
    ):
        for name in operators:
            property = "broken" if turn % 4 == 1 else "valid"
            style = chance.randrange(10**6)
            if property == "broken":
                style = seed * BROKEN_STYLES + turn // 4 % BROKEN_STYLES
            yield [
                Trial(name, property, style, chance.randrange(10**9), chance.choice(VOLUMES))
                for _ in range(min(size, left - turn * size))
            ]
    for name in (name for name in names if name in PARSERS):
        for start in range(0, texts := calls // CALLS_PER_TEXT, 1000):
            count = min(1000, texts - start)
            yield [Trial(name, "parser", 0, chance.randrange(10**12), 0) for _ in range(count)]


def run_batch(batch, on_start):
    """The counts, and each failed trial with its error."""
    tally, failures = Tally(), []
    with trials.in_style(batch[0].operator, batch[0].style):
        for index, trial in enumerate(batch):
            on_start(index)
            try:
                if trial.operator in PARSERS:
                    is_refused = PARSERS[trial.operator](Random(trial.seed))
                    tally.calls["refused" if is_refused else "right"] += 1
                else:
                    trials.run(trial, tally)
            except Exception as error:
                is_explained = isinstance(error, AssertionError) and error.args
                failures.append((trial, str(error) if is_explained else traceback.format_exc()))
    return tally, failures


def serve(connection, supervisors_end, progress):
    supervisors_end.close()  # So that the worker ends if its supervisor does.
    resource.setrlimit(resource.RLIMIT_DATA, (WORKER_BYTES, WORKER_BYTES))
    faulthandler.enable()
    torch.set_num_threads(1)

    def on_start(index):
        progress[:] = index, time.monotonic()

    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(run_batch(connection.recv(), on_start))


class Worker:
    def __init__(self):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._progress = context.RawArray("d", 2)
        arguments = theirs, self.connection, self._progress
        self._process = context.Process(target=serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def start(self, batch):
        self.batch = batch
        self._progress[:] = 0, time.monotonic()
        self.connection.send(batch)

    @property
    def is_hung(self):
        return time.monotonic() - self._progress[1] > PATIENCE_SECONDS

    def finish(self):
        """As `run_batch`. The counts of a batch are lost with its worker."""
        try:
            if self.connection.poll():
                return self.connection.recv()
            reason = f"the worker made no progress for {PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            self._process.join()
            reason = f"the worker ended with status {self._process.exitcode}"
        self.stop()
        return Tally(), [(self.batch[int(self._progress[0])], reason)]

    @property
    def is_alive(self):
        return self._process.is_alive()

    def stop(self):
        self._process.kill()
        self._process.join()


def results(batches, jobs):
    """For each batch, the name of what it tried, the counts and the failures."""
    idle, busy = [], []
    try:
        while True:
            for batch in itertools.islice(batches, jobs - len(busy)):
                busy.append(idle.pop() if idle else Worker())
                busy[-1].start(batch)
            if not busy:
                return
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in [w for w in busy if w.connection in ready or w.is_hung]:
                yield worker.batch[0].operator, *worker.finish()
                busy.remove(worker)
                idle += [worker] * worker.is_alive
    finally:
        for worker in idle + busy:
            worker.stop()


def report(tallies):
    total = Tally()
    table = Table("", "calls", *OUTCOMES, "shapes", "geometries", box=None)
    for column in table.columns[1:]:
        column.justify = "right"

    def add_row(name, calls, *distinct):
        numbers = calls.total(), *(calls[outcome] for outcome in OUTCOMES), *distinct
        table.add_row(name, *(f"{number:,}" for number in numbers))

    operators = {name: tally for name, tally in tallies.items() if name not in PARSERS}
    for name, tally in sorted(operators.items()):
        add_row(name, tally.calls, len(tally.shapes), len(tally.geometries))
        total.calls += tally.calls
    shapes = sum(len(tally.shapes) for tally in operators.values())
    geometries = sum(len(tally.geometries) for tally in operators.values())
    add_row(f"all {len(operators)} operators", total.calls, shapes, geometries)
    for name in sorted(tallies.keys() - operators.keys()):
        add_row(f"parser of {name}", tallies[name].calls)
    Console(width=130).print(table)
    print(
        "\nright: within the contract's tolerance of the float64 reference, or passed by its judge."
        "\nill-conditioned: beyond that, by what a few roundings of the inputs explain, or as"
        " PyTorch.\nunspecified: the documentation leaves the result open; checked for stray"
        " accesses only.\nshapes, geometries: distinct sets of shapes, and of shapes, strides"
        " and dtypes."
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"operators, or parsers ({', '.join(PARSERS)}); default: all"
    )
    parser.add_argument(
        "--calls",
        type=int,
        default=1_000_000,
        help=f"of all operators together; each parser gets a text for every {CALLS_PER_TEXT}",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--replay", type=Trial.parse, metavar="TRIAL", help="repeat one trial")
    options = parser.parse_args()
    if unknown := set(options.names) - {*OPERATORS, *PARSERS}:
        parser.error(f"there is no native operator or parser called {min(unknown)}")
    if min(options.calls, options.jobs) < 1:
        parser.error("--calls and --jobs need to be at least 1")
    return options


def main():
    options = parse_arguments()
    # Thousands of kernels that nothing else needs get a folder of their own.
    os.environ["INFINI_OPS_CACHE_DIR"] = str(settings.cache_directory() / "fuzz")
    work = batches(options.names or [*OPERATORS, *PARSERS], options.calls, options.seed)
    tallies, started = collections.defaultdict(Tally), time.monotonic()
    try:
        for name, tally, failures in results(
            iter([[options.replay]]) if options.replay else work, options.jobs
        ):
            tally.calls["faults"] += len(failures)
            tallies[name].update(tally)
            for trial, message in failures[:3]:
                print(
                    f"FAULT {message:.3000}\nrepeat: make fuzz ARGS='--replay {trial}'\n",
                    flush=True,
                )
    except KeyboardInterrupt:
        print("Interrupted.")
    report(tallies)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = f"{time.monotonic() - started:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    print(f"Seed {options.seed}: {seconds}.")
    return any(tally.calls["faults"] for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main())
