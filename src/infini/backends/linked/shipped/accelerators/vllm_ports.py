"""The MetaX and Moore ports of vLLM, taken to have the functions that its own wheels have."""

from collections.abc import Callable

from torch import Tensor

from infini.backends.linked import prototypes
from infini.backends.linked.declaration import link_forms
from infini.backends.linked.library import Library
from infini.backends.linked.providers import Form
from infini.backends.linked.shipped.accelerators import declines_activation, declines_norm
from infini.backends.linked.shipped.accelerators.vllm import STABLE, UNSTABLE

_RENAMED = Library("vllm", distribution="vllm", glob="vllm/_C*.so")


def _forms(dispatch_key: str, symbol: str, *schemas: str) -> list[Form]:
    """From vLLM 0.22 on, these functions are to be had only through the dispatcher."""
    prototype = prototypes.parse(symbol, "void", ())
    return [
        Form(UNSTABLE, symbol, prototype),
        *(Form(STABLE, schema=schema, dispatch_key=dispatch_key) for schema in schemas),
        Form(_RENAMED, symbol, prototype),
    ]


def vllm_silu_and_mul(silu_and_mul: Callable[..., None], input: Tensor, out: Tensor) -> None:
    silu_and_mul(out, input)


def vllm_rms_norm(
    rms_norm: Callable[..., None], input: Tensor, weight: Tensor, eps: float, out: Tensor
) -> None:
    if not 2 <= input.ndim <= 4:  # vLLM has kernels for those ranks only.
        input, out = input.view(-1, input.shape[-1]), out.view(-1, input.shape[-1])
    rms_norm(out, input, weight, eps)


for _platform, _key in (("metax", "CUDA"), ("moore", "PrivateUse1")):
    _activation = _forms(
        _key,
        "silu_and_mul(at::Tensor&, at::Tensor&)",
        "_C::silu_and_mul(Tensor! result, Tensor input) -> ()",
    )
    _norm = _forms(
        _key,
        "rms_norm(at::Tensor&, at::Tensor&, at::Tensor&, double)",
        "_C::rms_norm(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()",
        "_C::rms_norm(Tensor! result, Tensor input, Tensor weight, float epsilon) -> ()",
    )
    link_forms("silu_and_mul", _platform, _activation, declines_activation)(vllm_silu_and_mul)
    link_forms("rms_norm", _platform, _norm, declines_norm)(vllm_rms_norm)
