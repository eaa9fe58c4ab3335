"""The matrix core: `out[i, j] = lhs[i, :] . rhs[j, :]`, for operands of `[m, k]` and `[n, k]`.

A "line" is one such run along `k`. `blocked` multiplies two large operands, and
`gemv_dot` and `gemv_axpy` a few lines by a large `rhs`, row-major or column-major. `product` and
`large` plan them for plain tensors; convolutions bring operands of their own.

`packed` multiplies by a weight that has a channel in each lane, and `panels` plans it for a
`PackedWeight`, whose `records` it reads. `packed_amx` has the loops for matrix registers, and
`grouped` shares tokens out among experts.

A microkernel does the arithmetic and owns the register tile. Other sizes are in `tuning` and
`packed_tuning`.

A sum is added up in an order that depends on the shapes and the target, never on the tasks. A
long one is cut into stretches, as in `jit.sums`. In `packed` the order does not depend on the
number of tokens either.
"""
