"""Tutorial 3: a full kernel. It multiplies a stack of small matrices, and applies a ReLU."""

import torch
from timing import compare

import infini
from infini import lang

ROWS = 4


def reference(a, b):
    return torch.relu(a @ b)


# `shapes` has each call checked and `out` allocated. The threads share the tasks, one for each
# matrix, and the kernel's first parameter tells it which task it is running.
@infini.operator(
    reference=reference, shapes="batch m k, batch k n -> batch m n", tasks=lambda batch: batch
)
def small_products(matrix, a, b, out):
    _, m, k = a.shape
    # `lang.loop` and `lang.spans` run in the kernel. Python's own loops unroll while tracing, so
    # this keeps a tile of four rows by two vectors in registers, and each load serves several sums.
    for first in lang.loop(0, m, ROWS):
        rows = [lang.minimum(first + n, m - 1) for n in range(ROWS)]  # The last row may repeat.
        for span in lang.spans(b.shape[2], unroll=2):
            sums = [lang.Variable(lang.zeros(span)) for _ in rows]
            for depth in lang.loop(k):
                right = b[matrix, depth, span]
                for row, total in zip(rows, sums, strict=True):
                    total.value = lang.fma(a[matrix, row, depth], right, total.value)
            for row, total in zip(rows, sums, strict=True):
                out[matrix, row, span] = lang.maximum(total.value, 0)


if __name__ == "__main__":
    infini.check(small_products)
    for size in (16, 64):
        compare(small_products, reference, *torch.randn(2, 256, size, size))
