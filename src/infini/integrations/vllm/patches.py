"""Every change that the plugin makes to vLLM where that has no extension point."""

import logging
import re

from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.model_executor.layers.rotary_embedding.fope import FourierRotaryEmbedding

from infini.integrations.vllm import linear, moe, recurrent


def apply() -> None:
    # Every unquantised linear layer and output head gets its product from this function, which
    # knows only the kernels of vLLM's CPU build. Out-of-tree layers are matched by their exact
    # class, and would miss the many subclasses that models define.
    for module in (utils, vocab_parallel_embedding):
        module.dispatch_cpu_unquantized_gemm = linear.pack_floats
    # A platform cannot choose the router of a mixture of experts.
    router_factory.CPURouter = moe.Router
    # LFM2 decodes with this kernel of vLLM's CPU build, except on AArch64.
    causal_conv1d.causal_conv1d_update_cpu = recurrent.convolve_step
    # It inherits a call of the plain rotary kernel, which would misread its table.
    FourierRotaryEmbedding.forward_cpu = FourierRotaryEmbedding.forward_native
    # A layer's parameters take codes of any dtype, and vLLM would warn of each.
    logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_not_about_codes)


def _is_not_about_codes(record: logging.LogRecord) -> bool:
    return not re.match(
        r"Attempted to load .* dtype torch.(int|float8).* into", record.getMessage()
    )
