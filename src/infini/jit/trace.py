"""The function being traced, as lines of LLVM IR.

The IR is written as text, which takes no more code than `llvmlite.ir` and is several times faster.
Speed matters because the IR is the key of the code cache, so even a cached kernel is traced.
"""

import contextlib
import contextvars
import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path

from infini.core.dtypes import DType
from infini.jit.targets import Target

ENTRY_POINT = "kernel"
OUT_OF_BOUNDS = -1
"""The status that a kernel returns when a bounds check fails in checked mode."""
_LANGUAGE = (Path(__file__).parent, Path(__file__).parent.with_name("lang"))


class TraceError(Exception):
    """A mistake in a kernel. The message ends with the kernel's line."""

    def __init__(self, message: str) -> None:
        frames = [
            frame
            for frame in traceback.extract_stack()
            if Path(frame.filename).parent not in _LANGUAGE
            and Path(frame.filename).name != "contextlib.py"
        ]
        super().__init__(f"{message}\n{traceback.format_list(frames[-1:])[0].rstrip()}")


class Trace:
    def __init__(self, target: Target, flushes_denormals: bool) -> None:
        self.target = target
        self.flushes_denormals = flushes_denormals
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.scopes = [0]
        self.scratch_bytes = 0
        # The condition of the latest `when`, and the number of IR lines at its end.
        self.last_condition: tuple[str, int] | None = None
        self._counter = itertools.count(1)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._counter)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def emit(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def begin_block(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def call(self, returns: str, intrinsic: str, *arguments: tuple[str, str]) -> str:
        """Calls an intrinsic with `(type, value)` arguments. Use the signature of the oldest
        supported LLVM, which newer versions upgrade when they parse the IR."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations[f"declare {returns} @llvm.{intrinsic}({types})"] = None
        call = f"call {returns} @llvm.{intrinsic}({', '.join(map(' '.join, arguments))})"
        if returns != "void":
            return self.assign(call)
        self.emit(call)
        return ""

    def leave(self, status: int) -> None:
        self.emit(f"ret i32 {status}")
        self.begin_block(self.fresh("unreached"))

    def open_scope(self) -> None:
        self.scopes.append(next(self._counter))

    def module(self) -> str:
        if len(self.scopes) > 1:
            raise TraceError("a traced loop was left with `break` or `return`")
        attributes = 'nounwind "no-builtins" "prefer-vector-width"="512"'
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                f"define i32 @{ENTRY_POINT}(ptr %words, i64 %task, ptr %scratch) {attributes} {{",
                *self.variables,
                *self.lines,
                "  ret i32 0",
                "}",
                *self.declarations,
                "!0 = !{i32 1}",
            ]
        )


_active: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
current = _active.get


@contextlib.contextmanager
def tracing(target: Target, flushes_denormals: bool) -> Iterator[Trace]:
    token = _active.set(Trace(target, flushes_denormals))
    try:
        yield current()
    finally:
        _active.reset(token)


def target() -> Target:
    """Returns the target of the kernel being traced."""
    return current().target


def lanes_of(dtype: DType) -> int:
    """Returns how many elements of `dtype` fill one vector register."""
    return current().target.lanes(dtype)
