"""The matrix core, which holds the GEMM and GEMV kernels.

They compute `out[i, j] = lhs[i, :] . rhs[j, :]` for operands of shapes `[m, k]` and `[n, k]`. A
"line" is one row of either operand, and "depth" is a position along `k`.

`blocked` multiplies two large operands. `gemv_dot` and `gemv_axpy` multiply a few lines by a large
`rhs` that is row-major or column-major, respectively. `product` and `large` plan these for plain
tensors, while convolutions supply their own operands.

`packed` multiplies by a weight that has one output channel in each lane, and `panels` plans that
product for a `PackedWeight`, which `records` decodes. `packed_amx` has the loops for AMX, and
`grouped` distributes tokens among experts.

A microkernel does the arithmetic and sets the size of the register tile. Other sizes are in
`tuning` and `packed_tuning`.

The order of a sum's additions depends on the shapes and the target, never on the tasks. A long sum
is cut into stretches, as in `jit.sums`. In `packed` the order does not depend on the number of
tokens either.
"""
