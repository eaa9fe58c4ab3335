"""The models that would fail only once their weights had been fetched and loaded."""

from typing import Any


def check(model: Any) -> None:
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
