"""Sample calls of the operators that are ATen's own. This module does not import torch."""

from infini.backends.aten import derived

NEED_A_GPU = frozenset({"batch_norm_elemt", "cudnn_convolution", "internal_conv_depthwise2d"})
"""ATen has no CPU kernel for these."""
NEED_ANOTHER_LAYOUT = frozenset(
    {"hspmm", "mkldnn_adaptive_avg_pool2d", "sparse_sampled_addmm", "sspaddmm"}
)
"""No call of these is valid, since only strided tensors can be passed."""


def has_cases(name: str) -> bool:
    return name in derived.names() and name not in NEED_ANOTHER_LAYOUT
