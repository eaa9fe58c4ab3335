"""How each architecture differs from the plainest decoder, under its `model_type`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    gguf: str
    """The architecture's name in a GGUF file."""
    options: Mapping[str, object]
    """The optional keys of `config.json` that apply, with transformers' defaults."""
    defaults: Mapping[str, object] = {}
    """transformers' defaults for the keys that all architectures read, where they are unusual."""
    biased: tuple[str, ...] = ()
    """The projections that always have a bias."""
    activation: str = "silu"
    normalises_heads: bool = False
    normalises_outputs: bool = False
    """Whether attention and the MLP each have a norm after them too."""
    norm_offset: float = 0.0
    """The constant to add to each norm's weight as safetensors files store it."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the square root of their width."""
    stores_fused: bool = False
    """Whether files have one matrix for q, k and v, and one for gate and up."""
    gguf_interleaves: bool = False
    """Whether a GGUF file keeps the two channels of a rotary pair next to each other."""
    rope_aliases: Mapping[str, str] = {}
    """Maps the architecture's own names for RoPE scalings to the usual ones."""
    recurrence: Literal["delta_rule", "mamba2"] | None = None
    """The kind of recurrence that some layers have in place of attention, if any."""
    gates_attention: bool = False
    """Whether each head's query is followed by a gate, whose sigmoid scales the head's output."""
    shared_expert: str | None = None
    """The key with the width of an MLP that every token goes through, beside any experts."""
    weighs_shared_expert: bool = False
    """Whether the shared expert's output is scaled by the sigmoid of its own router."""


_GRANITE = {
    "attention_bias": False,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_SWITCHED_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_WINDOWS = {**_SWITCHED_WINDOW, "max_window_layers": 28, "layer_types": None}
_QWEN3_5 = Architecture(
    "qwen35",
    {
        "attention_bias": False,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
    normalises_heads=True,
    norm_offset=1.0,
    recurrence="delta_rule",
    gates_attention=True,
)

ARCHITECTURES = {
    "llama": Architecture(
        "llama", {"attention_bias": False, "mlp_bias": False}, gguf_interleaves=True
    ),
    "mistral": Architecture(
        "llama",
        {"sliding_window": 4096, "layer_types": None},
        {"num_key_value_heads": 8},
        gguf_interleaves=True,
    ),
    "mixtral": Architecture(
        "llama",
        {**_EXPERTS, "num_experts": None, "sliding_window": None},
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        gguf_interleaves=True,
    ),
    "qwen2": Architecture("qwen2", _QWEN_WINDOWS, biased=("q", "k", "v")),
    "qwen3": Architecture(
        "qwen3",
        {**_QWEN_WINDOWS, "attention_bias": False},
        {"head_dim": 128},
        normalises_heads=True,
    ),
    "qwen3_moe": Architecture(
        "qwen3moe",
        {
            **_SWITCHED_WINDOW,
            "attention_bias": False,
            "num_experts": 128,
            "num_local_experts": None,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        {"num_key_value_heads": 4, "intermediate_size": 6144},
        normalises_heads=True,
    ),
    "granite": Architecture("granite", {**_GRANITE, "mlp_bias": False}, gguf_interleaves=True),
    "granitemoe": Architecture("granitemoe", {**_GRANITE, **_EXPERTS}, gguf_interleaves=True),
    "gemma3_text": Architecture(
        "gemma3",
        {
            "attention_bias": False,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "layer_types": None,
            "rope_local_base_freq": 1e4,
            "final_logit_softcapping": None,
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
        activation="gelu_tanh",
        normalises_heads=True,
        normalises_outputs=True,
        norm_offset=1.0,
        scales_embedding=True,
    ),
    "phi3": Architecture(
        "phi3",
        {"sliding_window": None, "partial_rotary_factor": 1},
        {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        stores_fused=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(
        gguf="qwen35moe",
        options={
            **_QWEN3_5.options,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2},
        shared_expert="shared_expert_intermediate_size",
        weighs_shared_expert=True,
    ),
    "granitemoehybrid": Architecture(
        "granitehybrid",
        {
            **_GRANITE,
            **_EXPERTS,
            "shared_intermediate_size": 1024,
            "position_embedding_type": None,
            "layer_types": None,
            "layers_block_type": None,
            "mamba_n_heads": 128,
            "mamba_n_groups": 1,
            "mamba_d_state": 256,
            "mamba_d_head": "auto",
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
            "time_step_limit": None,
        },
        gguf_interleaves=True,
        recurrence="mamba2",
        shared_expert="shared_intermediate_size",
    ),
}
