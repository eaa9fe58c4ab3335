"""Implements `add`'s `auto_tuning`, which times candidate launches once and caches the fastest."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton

from infini.backends.triton import device
from infini.backends.triton.language import INTERPRETED
from infini.backends.triton.launch import ALIGNMENT
from infini.backends.triton.program import Program, require_driver
from infini.contracts.arithmetic import check_tuning
from infini.core import cache
from infini.core.errors import CompileFailed, InvalidArgument
from infini.core.integers import power_of_two
from infini.core.platform_facts import KernelLimits
from infini.core.tensor import Options, Tensor
from infini.dispatch import torch_bridge
from infini.dispatch.call import Call
from infini.runtime.forking import delays_fork
from infini.runtime.plan import Operands, Work

Config = dict[str, Any]
Run = Callable[[Operands], None]

_WARMUP_MILLISECONDS, _REPETITION_MILLISECONDS = 5, 25
_WINNERS: dict[str, bytes] = {}
"""The winners that this process has found, in case it cannot use the disk cache."""


def work(call: Call, plan: Callable[[Call], Program], settings: Config) -> Work:
    """Returns the work for a call that asks for auto-tuning.

    Timing needs real tensors, so a plan with no cached winner is tuned when it runs.
    """
    try:
        check_tuning(settings)
    except InvalidArgument as error:
        warnings.warn(f"{call.name} is not tuned. {error}", RuntimeWarning, stacklevel=1)
        return _Tuner(call, plan, {}).planned({})
    tuner = _Tuner(call, plan, copy.deepcopy(settings))
    if INTERPRETED.value or not call.arguments["out"].size:
        return tuner.planned(tuner.candidates[0])
    require_driver(call)
    if (winner := tuner.known_winner()) is not None:
        with contextlib.suppress(CompileFailed):
            return tuner.planned(winner, is_trial=True)
    return Work(function=tuner.until_tuned())


def _own_candidates(limits: KernelLimits) -> list[Config]:
    """Returns the default candidates. The untuned launch of `add` is first, so it wins a tie."""
    tile = limits.tile
    choices = [(tile, 4), (tile // 4, 4), (tile // 2, 4), (tile, 8), (2 * tile, 8)]
    allowed = dict.fromkeys((size, limits.fitting_warps(warps)) for size, warps in choices)
    return [{"num_warps": warps, "constexprs": {"BLOCK_SIZE": size}} for size, warps in allowed]


class _Tuner:
    def __init__(self, call: Call, plan: Callable[[Call], Program], settings: Config) -> None:
        self._call, self._plan, self._settings = call, plan, settings
        self.candidates = list(settings.get("candidates") or _own_candidates(call.platform.limits))
        self._warmup = settings.get("warmup_milliseconds", _WARMUP_MILLISECONDS)
        self._repetition = settings.get("repetition_milliseconds", _REPETITION_MILLISECONDS)

    def _with(self, config: Config) -> Call:
        call = copy.copy(self._call)
        call.arguments = {**call.arguments, "config": Options(config)}
        return call

    def planned(self, config: Config, is_trial: bool = False) -> Work:
        call = self._with(config)
        return self._plan(call).work(call, warns=not is_trial)

    def _trial(self, config: Config) -> Run | None:
        try:
            return self.planned(config, is_trial=True).function
        except CompileFailed:
            return None

    @functools.cached_property
    def _key(self) -> str:
        count, keys = self._call.arguments["out"].size, self._settings.get("keys")
        # The element count is the kernel's only size, so any name in `keys` refers to that count.
        size = ("up to", power_of_two(count)) if keys is None else count if keys else "any"
        launches = self._plan(self._with(self.candidates[0])).launches
        code = [(launch.kernel.cache_key, launch.variant()) for launch in launches]
        timing = self.candidates, self._warmup, self._repetition
        return cache.key_of(
            "tuning", device.model(self._call), triton.__version__, code, size, timing
        )

    def known_winner(self) -> Config | None:
        entry = _WINNERS.get(self._key) or cache.read(self._key)
        return next((config for config in self.candidates if _entry(config) == entry), None)

    def until_tuned(self) -> Run:
        """Returns a function that tunes on its first call outside a graph capture.

        Until then, the function runs the first candidate that compiles.
        """
        usable = next(filter(None, map(self._trial, self.candidates)), None)
        # If no candidate compiles, planning the first one again warns and declines the call.
        untuned = usable or self.planned(self.candidates[0]).function
        assert untuned is not None
        guard, device_type = torch_bridge.stream_guard(self._call), self._call.device.type
        tuned: Run | None = None

        def run(operands: Operands) -> None:
            nonlocal tuned
            # Waiting for the device would also spoil a capture on another stream than the call's.
            if tuned is None and not device.is_capturing(device_type):
                with guard(operands):
                    if not device.is_capturing(device_type):
                        tuned = self._tune(operands) or untuned
            (tuned or untuned)(operands)

        return run

    @delays_fork
    def _tune(self, operands: Operands) -> Run | None:
        winner = self.known_winner()  # Another plan may have found the winner in the meantime.
        if winner is not None and (run := self._trial(winner)):
            return run
        runs = [(config, run) for config in self.candidates if (run := self._trial(config))]
        try:
            winner, run = runs[0] if len(runs) == 1 else self._fastest(runs, operands)
        except Exception as error:  # The device may lack timers, or the memory for the trials.
            message = f"{self._call.name} is not tuned. {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
        _WINNERS[self._key] = _entry(winner)
        cache.write(self._key, _entry(winner))
        return run

    def _fastest(self, runs: list[tuple[Config, Run]], operands: Operands) -> tuple[Config, Run]:
        """Times the runs, and returns the fastest with its config.

        The trials write to a temporary buffer, since `out` may also be an input.
        """
        out: Tensor = self._call.arguments["out"]
        place = out.argument.operand
        elsewhere = (*operands[:place], _memory_like(out), *operands[place + 1 :])

        def milliseconds(trial: tuple[Config, Run]) -> float:
            call = functools.partial(trial[1], elsewhere)
            timing = {"warmup": self._warmup, "rep": self._repetition, "return_mode": "median"}
            return float(triton.testing.do_bench(call, **timing))

        return min(runs, key=milliseconds)


def _entry(config: Config) -> bytes:
    return repr(config).encode()


def _memory_like(tensor: Tensor) -> torch.Tensor:
    """Allocates bytes that can replace the tensor's memory, with the same extent and alignment."""
    low, high = tensor.byte_range(0)
    start = -low + (tensor.argument.address + low) % ALIGNMENT
    return device.allocator(tensor.argument.device, start + high)()[start:]
