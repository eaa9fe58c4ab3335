"""Times the operators' workloads on an accelerator, with the device's timers and cold caches."""

import functools
import importlib.metadata
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from infini import conformance, ops
from infini.bench import operators
from infini.bench.operators import Result
from infini.bench.slots import Entrants
from infini.bench.timing import Call, Rounds
from infini.conformance import Arguments
from infini.core.contract import Contract
from infini.core.dtypes import DType
from infini.core.errors import is_installed
from infini.core.platforms import Platform
from infini.dispatch.registry import Implementation
from infini.dispatch.torch_bridge import torch_dtype
from infini.samples.generators import InputGenerator
from infini.samples.registry import Workload

MORE_ROWS = (4096,)
FLUSHED_BYTES = 1 << 30
"""Writing this many bytes flushes the device's caches, and keeps the device busy while the host
queues a call."""
MATRIX_SIZE = 8192
_QUEUED_CALLS = 10
"""This many calls fit in a device's queue, so none of them has to wait for space."""


class _HostTimer:
    """Stands in for the events of a device that has none. Its times include the host's."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize, self._seconds = synchronize, 0.0

    def record(self) -> None:
        self._synchronize()
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostTimer") -> float:
        return 1e3 * (end._seconds - self._seconds)


class Accelerator:
    """Times calls on one device, whose torch module may have only part of `torch.cuda`'s API."""

    def __init__(self, platform: Platform, device: str, rounds: int) -> None:
        self._platform, self._device, self._rounds = platform, torch.device(device), rounds
        self._module = getattr(torch, platform.device_type)
        self._synchronize = getattr(self._module, "synchronize", lambda: None)
        self._flushed = self._bytes(FLUSHED_BYTES)
        self._flops: dict[DType, float] = {}

    def describe(self) -> dict[str, object]:
        versions = (
            f"infini-ops {importlib.metadata.version('infini-ops')}, torch {torch.__version__}"
        )
        if is_installed("triton"):
            # Ask the module for its version, since a vendor's Triton has another package name.
            import triton

            versions += f", triton {triton.__version__}"
        name = getattr(self._module, "get_device_name", str)(self._device)
        facts: dict[str, object] = {
            "device": f"{name} ({self._platform.name})",
            "versions": versions,
        }
        if not hasattr(self._module, "Event"):
            facts["timer"] = "the host's clock, since the device has no events"
        return facts

    def _timer(self) -> Any:
        event = getattr(self._module, "Event", None)
        return event(enable_timing=True) if event else _HostTimer(self._synchronize)

    def _made_current(self) -> AbstractContextManager[object]:
        return getattr(self._module, "device", nullcontext)(self._device)

    def _bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def _copy(self, moved_bytes: int) -> Call:
        return functools.partial(self._bytes(moved_bytes // 2).copy_, self._bytes(moved_bytes // 2))

    def copy_bytes_per_second(self) -> float:
        return FLUSHED_BYTES / self.race({"copy": self._copy(FLUSHED_BYTES)})["copy"]

    def flops_per_second(self, dtype: DType) -> float:
        """Measures the rate of the vendor's product of two large matrices."""
        if dtype not in self._flops:
            matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=self._device)
            matrix = matrix.to(torch_dtype(dtype))
            seconds = self.race({"product": lambda: matrix @ matrix})["product"]
            self._flops[dtype] = 2 * MATRIX_SIZE**3 / seconds
        return self._flops[dtype]

    def race(self, rivals: Mapping[str, Call]) -> dict[str, float]:
        return self._run_rounds(rivals).medians()

    def host_seconds(self, call: Call) -> float:
        """Measures how long a call takes to return, in a series that starts on an idle device."""
        seconds = []
        with self._made_current():
            self._synchronize()
            for _ in range(_QUEUED_CALLS):
                started = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - started)
            self._synchronize()
        return statistics.median(seconds)

    def _run_rounds(self, rivals: Mapping[str, Call], guests: Collection[str] = ()) -> Rounds:
        """Times the calls on the device, in seconds. Each round runs every call once."""
        timers: dict[str, list[list[Any]]] = {name: [] for name in rivals}
        found = Rounds({}, {})
        with self._made_current():
            for name, call in rivals.items():
                with found.dropping(name, guests):
                    call()  # This untimed first call compiles the kernels.
            for _, name in itertools.product(range(self._rounds), rivals):
                start, end = pair = [self._timer(), self._timer()]
                self._flushed.zero_()
                with found.dropping(name, guests):
                    start.record()
                    rivals[name]()
                    end.record()
                    timers[name].append(pair)
            self._synchronize()
        for name in timers.keys() - found.errors.keys():
            found.seconds[name] = [start.elapsed_time(end) / 1e3 for start, end in timers[name]]
        return found

    def measure(
        self,
        contract: Contract,
        workload: Workload,
        dtype: DType,
        slots: Sequence[Implementation],
        compile: bool,
    ) -> Result:
        arrays = conformance.with_outputs(
            contract, workload.make_arguments(), InputGenerator(dtype, "")
        )
        moved = workload.moved_bytes or sum(operators.traffic(contract, arrays))
        arguments = conformance.on_device(contract, arrays, str(self._device))
        arguments |= workload.views(arguments)
        function = getattr(ops, contract.name)

        def calls_of(slot: int) -> list[Call]:
            return [functools.partial(function, **arguments, implementation_index=slot)]

        def try_out(slot: int) -> None:
            function(**arguments, implementation_index=slot)
            with self._made_current():
                self._synchronize()  # A kernel's fault shows only now.

        entrants = Entrants(slots, try_out)
        if attention := _ATTENTION_PEERS.get(contract.name):
            peers = {"eager": [attention(arguments)]}
        else:
            peers = operators.peers_of(contract, [arguments], compile)
        rivals = {name: calls[0] for name, calls in (entrants.rivals(calls_of) | peers).items()}
        found = self._run_rounds({**rivals, "memory": self._copy(moved)}, entrants.guests)
        seconds = found.medians()

        limits = {"memory": seconds["memory"]}
        if workload.flops and dtype.is_float:
            limits["arithmetic"] = workload.flops / self.flops_per_second(dtype)
        result = operators.result(
            contract,
            workload,
            dtype,
            moved,
            entrants.times(found),
            {n: seconds[n] for n in peers},
            limits,
        )
        return result._replace(host_seconds=self.host_seconds(*calls_of(result.slot)))


def _attend(sequences: list[list[torch.Tensor]], is_causal: bool) -> Call:
    """Returns a call that runs torch's attention on each sequence's queries, keys and values, which
    are given as `[batch, tokens, heads, D]`."""
    dense = [[x.transpose(1, 2).contiguous() for x in tensors] for tensors in sequences]
    return lambda: [
        scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
        for q, k, v in dense
    ]


def _prefill_peer(arguments: Arguments) -> Call:
    spans = itertools.pairwise(arguments["cu_seqlens_q"].tolist())
    sequences = [[arguments[name][None, start:end] for name in "qkv"] for start, end in spans]
    return _attend(sequences, is_causal=True)


def _decode_peer(arguments: Arguments) -> Call:
    pages, length = arguments["block_table"].long(), int(arguments["cache_seqlens"].max())
    cached = [arguments[name][pages].flatten(1, 2)[:, :length] for name in ("k_cache", "v_cache")]
    return _attend([[arguments["q"], *cached]], is_causal=False)


_ATTENTION_PEERS = {
    "flash_attn_varlen_func": _prefill_peer,
    "flash_attn_with_kvcache": _decode_peer,
}
