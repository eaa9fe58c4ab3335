"""Reads a model's configuration. `config.json` is read as transformers 4 or 5 writes it."""

import dataclasses

from infini.core import dtypes
from infini.loaders.fields import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, Fields
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_config import read_gguf_config
from infini.loaders.recurrence import read_recurrence
from infini.loaders.ropes import FULL, SLIDING, read_ropes
from infini.models.architectures import ARCHITECTURES, Architecture
from infini.models.config import Config, Routing

_MULTIMODAL = {name: f"{name}_text" for name in ("gemma3", "qwen3_5", "qwen3_5_moe")}
"""Of these models, we run the part that reads text."""
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"),
}
_REPLACEMENTS = (
    *("configuration_files", "per_layer_config", "text_config", "decoder", "generator"),
    *("fusion_config", "transformers_weights"),
)
"""These keys make transformers load another configuration, other layers or other weights."""
_DTYPES = {
    **{dtype.name: dtype for dtype in dtypes.FLOATS},
    "half": dtypes.float16,
    "float": dtypes.float32,
    "double": dtypes.float64,
}


def read_config(model: ModelFiles | GgufFile) -> Config:
    return read_gguf_config(model) if isinstance(model, GgufFile) else _read_json_config(model)


def read_dtype(model: ModelFiles | GgufFile) -> dtypes.DType | None:
    """The dtype that `config.json` asks to compute in. A name of no float type asks for none."""
    if isinstance(model, GgufFile):
        return None
    fields = Fields(model, "config.json", model.read_json("config.json"))
    name = fields.get("dtype", fields.get("torch_dtype"))
    if fields.get("model_type") in ("qwen3_5", "qwen3_5_moe"):  # Its text part loads on its own.
        text = fields.nested("text_config")
        name = text.get("dtype", text.get("torch_dtype", name))
    if isinstance(name, dict):  # Of a dtype for each module, transformers takes the root's.
        name = name.get("", "float32")
    return _DTYPES.get(str(name).removeprefix("torch."))


def _read_json_config(files: ModelFiles) -> Config:
    fields = Fields(files, "config.json", files.read_json("config.json"))
    name = "generation_config.json"
    generation = Fields(files, name, files.read_json(name, required=False))
    end_tokens = generation.tokens("eos_token_id") or fields.tokens("eos_token_id")
    architecture = fields.choice("model_type", (*ARCHITECTURES, *_MULTIMODAL))
    if architecture not in _MULTIMODAL:
        return _decoder_config(fields, architecture, end_tokens)
    _refuse_other_models(fields, allowed="text_config")
    text, architecture = fields.nested("text_config"), _MULTIMODAL[architecture]
    text.fixed("model_type", architecture)
    config = _decoder_config(text, architecture, end_tokens or text.tokens("eos_token_id"))
    if architecture != "gemma3_text":
        # transformers goes by the inner key for the text part, and by the outer for the whole.
        is_tied = config.ties_embeddings or fields.flag("tie_word_embeddings")
        return dataclasses.replace(config, ties_embeddings=is_tied)
    # The head belongs to the whole model, and has no cap.
    is_tied = fields.flag("tie_word_embeddings", "tie_word_embeddings" not in fields.values)
    return dataclasses.replace(config, ties_embeddings=is_tied, logit_cap=None)


def _refuse_other_models(fields: Fields, allowed: str = "") -> None:
    fields.require(fields.values.get("is_causal", True) is True, "is_causal", "true")
    fields.fixed("is_encoder_decoder", False)
    fields.unset(*(key for key in _REPLACEMENTS if key != allowed))
    for key in ("attention_chunk_size", "kv_sharing_modes"):  # transformers' KV cache reads these.
        fields.fixed(key, None)


def _decoder_config(stated: Fields, architecture: str, end_tokens: frozenset[int]) -> Config:
    _refuse_other_models(stated)
    traits = ARCHITECTURES[architecture]
    fields = stated.having({**traits.defaults, **traits.options, **stated.values})
    # An option of other architectures is absent here, as transformers does not read it.
    options = fields.having({key: fields.values[key] for key in traits.options})
    options.unset("attn_logit_softcapping", "use_bidirectional_attention")
    key = "hidden_activation" if "hidden_activation" in options.values else "hidden_act"
    fields.choice(key, _ACTIVATIONS[traits.activation], "silu")
    if traits.recurrence == "delta_rule":  # vLLM reads this key, and transformers does not.
        fields.choice("output_gate_type", _ACTIVATIONS["silu"], "silu")

    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    fields.require(heads % kv_heads == 0, "num_key_value_heads", f"to divide the {heads} heads")
    head_size = fields.size("head_dim", hidden // heads, most=MAX_HEAD_SIZE)
    fields.require(head_size % 2 == 0, "head_dim", "to be even")
    intermediate = fields.size(traits.shared_expert or "intermediate_size")
    layers = fields.size("num_hidden_layers", most=MAX_LAYERS)

    biased = set(traits.biased)
    if options.flag("attention_bias"):
        biased |= {"q", "k", "v", "o"}
    if options.flag("mlp_bias"):
        biased |= {"gate", "up", "down"}
    if options.flag("mamba_conv_bias"):
        biased.add("conv")
    if options.flag("mamba_proj_bias"):
        biased |= {"recurrent_in", "recurrent_out"}
    is_hybrid = traits.recurrence is not None
    kinds, window = ([FULL] * layers, -1) if is_hybrid else _layer_types(fields, options, layers)
    ropes, context = read_ropes(fields, options, traits, head_size)
    cut = None if is_hybrid or "sliding_window" in options.values else _cache_window(fields)
    context_key = None
    if cut and cut < context:
        context, context_key = cut, "sliding_window"
    usual_scale = options.real("query_pre_attn_scalar", head_size) ** -0.5
    cap = "final_logit_softcapping"
    return Config(
        architecture=architecture,
        vocabulary=fields.size("vocab_size"),
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        eps=fields.real("rms_norm_eps", 1e-6),
        windows=[window if kind == SLIDING else -1 for kind in kinds],
        ropes=[ropes[kind] for kind in kinds],
        routing=_routing(fields, options, traits, layers),
        biased=biased,
        attention_scale=options.real("attention_multiplier", usual_scale),
        embedding_scale=options.real(
            "embedding_multiplier", hidden**0.5 if traits.scales_embedding else 1
        ),
        residual_scale=options.real("residual_multiplier", 1),
        logit_divisor=options.real("logits_scaling", 1),
        logit_cap=None if options.get(cap) is None else options.real(cap),
        ties_embeddings=fields.flag("tie_word_embeddings"),
        end_tokens=end_tokens,
        context_key=context_key,
        recurrence=read_recurrence(options, traits, layers, hidden),
    )


def _cache_window(fields: Fields) -> int | None:
    """Returns the length past which transformers' Llama slides its KV cache but not its mask, which
    matches no model. Returns `None` if there is no such length.

    transformers does so whatever `use_sliding_window` says. It ignores a window of 1, and a smaller
    value is no window.
    """
    window = fields.get("sliding_window", 0)
    if fields.get("layer_types") or (isinstance(window, int | float) and window <= 1):
        return None
    return fields.size("sliding_window", most=1 << 63)


def _layer_types(fields: Fields, options: Fields, layers: int) -> tuple[list[str], int]:
    """Returns the layers' types, and how many earlier tokens a sliding layer sees (-1 for all)."""
    slides = options.flag("use_sliding_window", "use_sliding_window" not in options.values)
    slides = slides and options.get("sliding_window") is not None
    kinds = [FULL] * layers
    if slides:
        first = options.size("max_window_layers", 0, least=0)
        period = options.size("sliding_window_pattern", layers + 1)
        kinds = [SLIDING if n >= first and (n + 1) % period else FULL for n in range(layers)]
    known = (FULL, SLIDING) if "layer_types" in options.values else (kinds[0],)
    kinds = fields.get("layer_types", kinds)
    is_valid = isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)
    fields.require(is_valid, "layer_types", f"{' or '.join(known)} for each layer")
    return kinds, options.size("sliding_window") - 1 if slides else -1


def _routing(fields: Fields, options: Fields, traits: Architecture, layers: int) -> Routing:
    if "num_experts_per_tok" not in options.values:
        return Routing()
    # Of the two names for the count, the one without a default outranks the other.
    names = [key for key in options.values if key in ("num_experts", "num_local_experts")]
    key = names[0] if options.get(names[-1]) is None else names[-1]
    may_be_dense = not {"mlp_only_layers", "shared_intermediate_size"}.isdisjoint(options.values)
    experts = options.size(key, least=0 if may_be_dense else 1, most=MAX_EXPERTS)
    if not experts:
        return Routing()
    dense, step = options.get("mlp_only_layers", []), options.size("decoder_sparse_step", 1)
    is_valid = isinstance(dense, list) and all(type(layer) is int for layer in dense)
    options.require(is_valid, "mlp_only_layers", "a list of layers' numbers")
    width = "moe_intermediate_size" if "moe_intermediate_size" in options.values else None
    return Routing(
        experts=experts,
        chosen=options.size("num_experts_per_tok", most=experts),
        intermediate=fields.size(width or "intermediate_size"),
        renormalises=options.flag("norm_topk_prob", "norm_topk_prob" not in options.values),
        layers=frozenset(range(step - 1, layers, step)).difference(dense),
        has_shared_expert=traits.shared_expert is not None,
    )
