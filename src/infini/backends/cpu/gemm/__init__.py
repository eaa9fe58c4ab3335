"""The matrix core: `out[i, j] = sum over k of left[i, k] * right[j, k]`.

`tiles` has the register tile that attention shares. `blocked` multiplies two large operands, and
`gemv_dot` and `gemv_axpy` a large one, row-major or column-major, by a few lines. `product` and
`large` plan them for plain tensors; convolutions and quantised weights bring operands of their own.
Every size and threshold is in `tuning`.

A sum is added up in an order that depends on the shapes and the target, never on the tasks.
"""
