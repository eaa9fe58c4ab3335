"""The kernels of operators, by family."""

from infini.backends.cpu.kernels import packed as packed
