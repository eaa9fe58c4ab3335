"""Which tensors a configuration calls for, other than those of the routed experts."""

from collections.abc import Iterator

from infini.loaders.checkpoint import Name
from infini.models.config import Config

EMBEDDING, HEAD, NORM = Name("embedding"), Name("head"), Name("norm")

_Shapes = dict[str, tuple[int, ...]]


def shapes(config: Config, fuses_mlp: bool) -> Iterator[tuple[Name, tuple[int, ...]]]:
    hidden = config.hidden
    norms = ["attention_norm", "mlp_norm"]
    if config.traits.normalises_outputs:
        norms += ["attention_out_norm", "mlp_out_norm"]
    yield EMBEDDING, (config.vocabulary, hidden)
    if not config.ties_embeddings:
        yield HEAD, (config.vocabulary, hidden)
    for layer in range(len(config.windows)):
        roles: _Shapes = dict.fromkeys(norms, (hidden,))
        roles |= _recurrent(config) if layer in config.recurrence.layers else _attention(config)
        roles |= (_routed if layer in config.routing.layers else _mlp)(config, fuses_mlp)
        for role, shape in roles.items():
            yield Name(role, layer), shape
            if role in config.biased:
                yield Name(role, layer, "bias"), shape[:1]
    yield NORM, (hidden,)


def _attention(config: Config) -> _Shapes:
    hidden, size = config.hidden, config.head_size
    queries, keys = config.query_rows, config.kv_heads * size
    roles: _Shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    if config.traits.stores_fused:
        roles = {"qkv": (queries + 2 * keys, hidden)}
    roles["o"] = (hidden, config.heads * size)
    if config.traits.normalises_heads:
        roles["q_norm"] = roles["k_norm"] = (size,)
    return roles


def _recurrent(config: Config) -> _Shapes:
    hidden, sizes = config.hidden, config.recurrence
    roles: _Shapes = {
        "conv": (sizes.channels, sizes.conv_width),
        "decay_rate": (sizes.heads,),
        "dt_bias": (sizes.heads,),
        "recurrent_out": (hidden, sizes.values),
    }
    if config.traits.recurrence == "mamba2":
        return roles | {
            "recurrent_in": (sizes.values + sizes.channels + sizes.heads, hidden),
            "skip": (sizes.heads,),
            "gated_norm": (sizes.values,),
        }
    return roles | {
        "recurrent_qkv": (sizes.channels, hidden),
        "recurrent_gate": (sizes.values, hidden),
        "beta": (sizes.heads, hidden),
        "dt": (sizes.heads, hidden),
        "gated_norm": (sizes.head_size,),
    }


def _mlp(config: Config, is_fused: bool) -> _Shapes:
    hidden, inner = config.hidden, config.intermediate
    if is_fused:
        return {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}
    return {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}


def _routed(config: Config, fuses_mlp: bool) -> _Shapes:
    roles: _Shapes = {"router": (config.routing.experts, config.hidden)}
    if config.routing.has_shared_expert:
        roles |= {f"shared_{role}": shape for role, shape in _mlp(config, fuses_mlp).items()}
        if config.traits.weighs_shared_expert:
            roles["shared_router"] = (1, config.hidden)
    return roles
