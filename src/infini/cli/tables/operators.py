"""The table of operators, with a column for each slot, and the setting that picks the winners."""

import argparse
import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence

from infini.backends import REGISTRY
from infini.bench import slots, winners
from infini.bench.operators import Result
from infini.bench.slots import SlotTime
from infini.cli import options as shared
from infini.cli.tables import Say
from infini.core import dtypes
from infini.core.contract import Contract
from infini.core.dtypes import DType
from infini.core.platforms import CPU, Platform
from infini.dispatch import preference
from infini.dispatch.registry import Implementation

_PEERS = ("eager", "compiled", "float32")


class OperatorTable:
    def __init__(
        self,
        platform: Platform,
        options: argparse.Namespace,
        say: Say,
        measure: Callable[..., Result],
        more_rows: tuple[int, ...] = (),
    ) -> None:
        self._platform, self._options, self._say = platform, options, say
        self._measure, self._more_rows = measure, more_rows
        self._columns = [0]

    def run(self, contracts: Sequence[Contract]) -> tuple[list[Result], str]:
        """Returns the results, and the value of `INFINI_OPS_PREFER` that picks the winners."""
        rivals = {contract: slots.worth_timing(contract, self._platform) for contract in contracts}
        self._columns = sorted({0, *(found.slot for each in rivals.values() for found in each)})
        self._say_heading(contracts)
        by_operator = {each: self._time(each, rivals[each]) for each in contracts}
        results = [result for each in by_operator.values() for result in each]
        ours = (each for each in headline(results, self._options) if each.slot == 0)
        if speedups := [each.speedup for each in ours if each.speedup]:
            mean, lost = statistics.geometric_mean(speedups), sum(ratio < 1 for ratio in speedups)
            verdict = f"{mean:.2f} x the fastest peer. Slower in {lost} of {len(speedups)}."
            self._say(f"\nGeometric mean: {verdict}")
        return results, self._say_winners(by_operator) if results else ""

    def _say_heading(self, contracts: Sequence[Contract]) -> None:
        every = (i for each in contracts for i in REGISTRY.implementations(each, self._platform))
        if found := next((i for i in every if slots.is_interpreted(i, self._platform)), None):
            self._say(f"\nSlot {found.slot} runs in Triton's interpreter, and is not timed.")
        names = [f"slot {slot}" if slot else "ours" for slot in self._columns]
        names += [*_PEERS, *["host"] * (self._platform is not CPU)]
        headings = _line("microseconds", "dtype", names, "speed-up", "rate", "of limit")
        self._say(f"\n{headings}")

    def _time(self, contract: Contract, rivals: list[Implementation]) -> list[Result]:
        results: list[Result] = []
        is_introduced = False
        for dtype in self._dtypes(contract, results):
            for workload in slots.workloads(contract, dtype, self._more_rows):
                if not self._options.workloads.search(workload.label):
                    continue
                if not is_introduced:
                    is_introduced = True
                    others = ", ".join(f"{each.slot} {each.name}" for each in rivals if each.slot)
                    self._say(f"{contract.name} ({others})" if others else contract.name)
                try:
                    compile = not self._options.no_compile
                    results.append(
                        self._measure(contract, workload, dtype, rivals, compile=compile)
                    )
                    self._say(self._row(results[-1]))
                except NotImplementedError as error:  # No slot runs, or the device lacks the peer.
                    self._say(f"  {workload.label}: {str(error).splitlines()[0]}")
        untimed = (time for result in results for time in result.slots if time.status != "timed")
        for line in dict.fromkeys(map(slots.why_untimed, untimed)):
            self._say(f"  {line}")
        return results

    def _dtypes(self, contract: Contract, results: list[Result]) -> Iterator[DType]:
        """Yields the dtypes to time. Without `--dtype`, float32 is added last if `results` is by
        then empty or has a slot that declined every workload."""
        names = dict.fromkeys(self._options.dtype or ["bfloat16"])
        usual = shared.dtypes_to_run(contract, [dtypes.BY_NAME[name] for name in names])
        yield from usual
        columns = zip(*(result.slots for result in results), strict=True)
        is_left_out = not results or any(all(t.status == "declined" for t in c) for c in columns)
        can_add = dtypes.float32 in contract.tested_dtypes and dtypes.float32 not in usual
        if is_left_out and can_add and not self._options.dtype:
            yield dtypes.float32

    def _row(self, result: Result) -> str:
        by_slot = {time.slot: _cell(time) for time in result.slots}
        cells = [by_slot.get(slot, "") for slot in self._columns]
        cells += [_microseconds(result.peer_seconds.get(peer)) for peer in _PEERS]
        if self._platform is not CPU:
            cells.append(_microseconds(result.host_seconds))
        is_arithmetic = result.bound == "arithmetic"
        work, unit = (result.flops, "GFLOPS") if is_arithmetic else (result.moved_bytes, "GB/s")
        return _line(
            f"  {result.workload}",
            result.dtype,
            cells,
            f"{result.speedup:.2f} x" if result.speedup else "",
            f"{work / result.seconds / 1e9:.1f} {unit}",
            f"{result.share_of_limit:.0%}",
        )

    def _say_winners(self, results: dict[Contract, list[Result]]) -> str:
        races = {contract: [result.slots for result in each] for contract, each in results.items()}
        order = winners.best_order(races)
        if not order.by_operator:
            self._say(f"\nThe default order picks the winners: leave {preference.VARIABLE} unset.")
            return ""
        self._say("")
        for contract in races:
            if own := order.by_operator.get(contract.name):
                gain = winners.gain(races[contract], (), order.of(contract))
                verdict = "passes over a slot that is slower or fails"
                if count := len(gain.ratios):
                    lost = sum(ratio < 1 for ratio in gain.ratios)
                    verdict = f"is {gain.mean:.2f} x the default. Slower in {lost} of {count}"
                self._say(f"{contract.name}: slot {', then '.join(map(str, own))} {verdict}.")
        self._say(f"This picks the winners:\n{preference.VARIABLE}={shlex.quote(str(order))}")
        return str(order)


def headline(results: list[Result], options: argparse.Namespace) -> list[Result]:
    """Returns the results without the float32 rows that were added for a declining slot, since
    those depend on what is installed."""
    narrow = {each.operator for each in results if each.dtype != "float32" and not options.dtype}
    return [each for each in results if each.dtype != "float32" or each.operator not in narrow]


def _line(label: str, dtype: str, times: list[str], speedup: str, rate: str, share: str) -> str:
    cells = " ".join(f"{time:>9}" for time in times)
    return f"{label:<44} {dtype:<8} {cells} {speedup:>8} {rate:>13} {share:>8}"


def _cell(time: SlotTime) -> str:
    return _microseconds(time.seconds) or time.status


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.{1 if seconds < 1e-3 else 0}f}"
