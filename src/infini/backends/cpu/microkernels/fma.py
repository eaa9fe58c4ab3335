"""Microkernels for any processor, which widen their operands and do one FMA per step."""

from infini import jit
from infini.backends.cpu.microkernels.base import Microkernel
from infini.backends.cpu.microkernels.operands import Record
from infini.backends.cpu.microkernels.packed import PackedMicrokernel
from infini.core.dtypes import DType, float32, float64, working_float
from infini.jit import Value


class _Fma(Microkernel):
    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return working_float(lhs, rhs, out) is self.accumulator_dtype

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        return jit.fma(lhs, rhs, total)


class Float32(_Fma):
    name = "f32_fma"
    word_dtype = accumulator_dtype = element_dtype = float32


class Float64(_Fma):
    name = "f64_fma"
    word_dtype = accumulator_dtype = element_dtype = float64


class PackedFma(PackedMicrokernel):
    name, kr = "fma", 1

    def unpack(self, record: Record, step: int) -> Value:
        return record.code(step).to(self.compute_dtype)

    def token_words(self, values: Value) -> Value:
        return values

    def multiply_add(self, weights: Value, token: Value, total: Value) -> Value:
        return jit.pinned(jit.fma(weights, token, total))
