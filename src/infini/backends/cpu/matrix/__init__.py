"""The matrix core: `out[i, j] = sum over k of left[i, k] * right[j, k]`.

`tiles` has the register tile that attention shares, `blocked` and `dots` the two algorithms, and
`product` chooses between them for operands in plain tensors.
"""
