"""What llama.cpp's converter does to Qwen3.5 and to Granite 4, beyond renaming tensors."""

import numpy as np

FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Recent versions join these."""


def is_recurrent(config):
    return [kind == "linear_attention" for kind in getattr(config, "layer_types", None) or ()]


def arranged(config, name, values):
    """The values of a tensor in the file's shape and order."""
    stem = name.split(".")[2] if name.startswith("blk.") else None
    if stem == "ssm_conv1d":
        values = values.squeeze()
    if config.model_type == "granitemoehybrid":
        shapes = {"ssm_a": (-1, 1), "ssm_d": (-1, 1), "ssm_norm": (config.mamba_n_groups, -1)}
        return values.reshape(shapes.get(stem, values.shape))
    if stem == "ssm_out":
        return _by_rank_in_group(config, values.T, config.linear_value_head_dim).T
    if stem in ("attn_qkv", "attn_gate", "ssm_conv1d") and any(is_recurrent(config)):
        return _by_rank_in_group(config, values, config.linear_value_head_dim)
    if stem in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return _by_rank_in_group(config, values, 1)
    return values


def _by_rank_in_group(config, rows, size):
    """Sorts the value heads, which come last, by their place among those of one key head."""
    count = config.linear_num_value_heads
    first, *heads = np.split(rows, len(rows) - size * np.arange(count, 0, -1))
    group = count // config.linear_num_key_heads
    return np.concatenate([first, *(head for rank in range(group) for head in heads[rank::group])])


def keys(config):
    if config.model_type == "granitemoehybrid":
        counts = [0 if each else config.num_key_value_heads for each in is_recurrent(config)]
        return {
            "attention.head_count_kv": np.array(counts, np.int32),
            "expert_shared_feed_forward_length": config.shared_intermediate_size,
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
            "ssm.conv_kernel": config.mamba_d_conv,
            "ssm.state_size": config.mamba_d_state,
            "ssm.group_count": config.mamba_n_groups,
            "ssm.time_step_rank": config.mamba_n_heads,
            "ssm.inner_size": config.mamba_expand * config.hidden_size,
        }
    if not config.model_type.startswith("qwen3_5"):
        return {}
    return {
        "attention.recurrent_layers": is_recurrent(config),
        "expert_count": getattr(config, "num_experts", None),
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
        "full_attention_interval": 4,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
