"""What would fail too late: a model once it had loaded, and a request inside the engine."""

from typing import Any

from vllm.exceptions import VLLMValidationError

_STORABLE = {"seed": (-(2**63), 2**63 - 1), "repetition_penalty": (1e-30, 1e30)}
_RECURRENT = (
    *("qwen3_5", "qwen3_next"),
    *("mamba2", "granitemoehybrid", "nemotron_h", "falcon_h1", "zamba2"),
    "lfm",
)
"""The beginnings of the types of the models whose recurrent layers are those in `recurrent.py`."""


def check_request(params: Any) -> None:
    """vLLM's runner stores these in arrays, where an overflow would end the engine."""
    for name, (low, high) in _STORABLE.items():
        value = getattr(params, name, None)
        if value is not None and not low <= value <= high:
            message = f"`{name}` needs to be from {low} to {high}, got {value}"
            raise VLLMValidationError(message, parameter=name)


def is_recurrent(model: Any) -> bool:
    return bool(model.is_hybrid or (model.is_attention_free and model.has_inner_state))


def check_states(cache: Any, model: Any) -> None:
    if cache.use_replayssm:
        raise NotImplementedError("infini-ops has no kernels for --use-replayssm")
    allowed = dict.fromkeys(("auto", "float32", str(model.dtype).removeprefix("torch.")))
    if cache.mamba_cache_dtype not in allowed:
        got = cache.mamba_cache_dtype
        raise ValueError(f"--mamba-cache-dtype needs one of {', '.join(allowed)}, got {got}")


def check_model(model: Any) -> None:
    config = model.hf_text_config
    if is_recurrent(model) and not config.model_type.startswith(_RECURRENT):
        layers = "its kind of recurrent layer"
    elif getattr(config, "index_topk", None):
        layers = "sparse attention"
    else:
        return
    raise NotImplementedError(
        f"infini-ops cannot run {model.architecture}: it has no kernels for {layers}, and vLLM "
        "has no PyTorch code to fall back on"
    )
