"""What a recording and the profiler know of a planned call."""

from collections.abc import Iterator

from infini.contracts import work
from infini.contracts.attention_problem import Attention
from infini.core import platforms
from infini.core.contract import call_by_name
from infini.core.errors import InvalidArgument
from infini.core.tensor import Tensor
from infini.dispatch.call import Call, RunningContents
from infini.runtime.plan import Operands

_MOST_SHAPES = 8


class CallSummary:
    """Implements `plan.Summary`. One is made only for a plan that is recorded or profiled."""

    def __init__(self, call: Call, slot: int) -> None:
        self.name, self.slot, self.shapes = call.name, slot, _show_shapes(call)
        self._call = call
        # Work is counted only on CPU. On an accelerator, a call's time covers only its launch.
        self._work, self._attention = work.Work(0), None
        if call.device == platforms.HOST:
            self._attention = next((r for r in call.rules if isinstance(r, Attention)), None)
            self._work = _work_by_shapes(call)

    def name_of(self, operand: int) -> str:
        tensors = self._call.tensors + self._call.pending
        return next(tensor.name for tensor in tensors if tensor.argument.operand == operand)

    def work(self, operands: Operands) -> tuple[int, int]:
        if self._attention is None:
            return self._work
        try:
            return work.of_attention(self._attention, RunningContents(operands))
        except InvalidArgument:  # Another thread has replaced the data of a tensor of lengths.
            return 0, 0


def _work_by_shapes(call: Call) -> work.Work:
    while call.contract.target is not None:
        call = call.redirected()
    moved, flops = work.BYTES.get(call.contract.name), work.FLOPS.get(call.contract.name)
    return work.Work(
        call_by_name(moved, call.arguments) if moved else work.size_of(call.tensors + call.pending),
        call_by_name(flops, call.arguments) if flops else 0,
    )


def _show_shapes(call: Call) -> str:
    """Formats the call's shapes. A dtype or weight format is shown only where it changes."""
    shapes, words, last = list(_shapes(call)), [], ""
    for kind, shape in shapes[:_MOST_SHAPES]:
        words += [kind] * (kind != last) + [f"[{','.join(map(str, shape))}]"]
        last = kind
    return " ".join(words + ["..."] * (len(shapes) > _MOST_SHAPES))


def _shapes(call: Call) -> Iterator[tuple[str, tuple[int, ...]]]:
    for parameter in call.signature:
        value = call.arguments[parameter.name]
        if parameter.type == "packed":
            yield value[2], value[3:]
            continue
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Tensor):
                yield item.dtype.name, item.shape
