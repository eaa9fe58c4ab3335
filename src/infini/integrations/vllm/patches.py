"""Every change that the plugin makes to vLLM where that has no extension point."""

from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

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
