"""What would fail too late: a model once it had loaded, and a request inside the engine."""

from typing import Any

from vllm.exceptions import VLLMValidationError

_STORABLE = {"seed": (-(2**63), 2**63 - 1), "repetition_penalty": (1e-30, 1e30)}


def check_request(params: Any) -> None:
    """vLLM's runner stores these in arrays, where an overflow would end the engine."""
    for name, (low, high) in _STORABLE.items():
        value = getattr(params, name, None)
        if value is not None and not low <= value <= high:
            message = f"`{name}` needs to be from {low} to {high}, got {value}"
            raise VLLMValidationError(message, parameter=name)


def check_model(model: Any) -> None:
    config = model.hf_text_config
    is_recurrent = model.is_hybrid or (model.is_attention_free and model.has_inner_state)
    if is_recurrent and not config.model_type.startswith("lfm"):
        layers = "Mamba or linear attention layers"
    elif getattr(config, "index_topk", None):
        layers = "sparse attention"
    else:
        return
    raise NotImplementedError(
        f"infini-ops cannot run {model.architecture}: it has no kernels for {layers}, and vLLM "
        "has no PyTorch code to fall back on"
    )
