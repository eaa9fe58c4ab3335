"""Two products of int8 neighbours, widened to int16 and added to an int32, on any processor.

x86 does a step's products and their sum with one `pmaddwd`.
"""

from infini.backends.cpu.microkernels.base import Microkernel
from infini.core.dtypes import DType, int8, int16, int32
from infini.jit import Value
from infini.jit.lanes import shuffle


class WideningDot(Microkernel):
    name = "i8_int16"
    kr = 2
    word_dtype = accumulator_dtype = element_dtype = int32
    group_dtype = int16

    def accepts(self, lhs: DType, rhs: DType, out: DType) -> bool:
        return lhs is rhs is int8

    def multiply_add(self, lhs: Value, rhs: Value, total: Value) -> Value:
        products = lhs.view(int16).to(int32) * rhs.view(int16).to(int32)
        even, odd = (shuffle(products, products, range(n, products.lanes, 2)) for n in (0, 1))
        return total + (even + odd)

    def widened(self, elements: Value) -> Value:
        return elements.view(int8).to(int16).view(int32)
