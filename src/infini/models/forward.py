"""The forward pass of a ragged batch over a pool of pages, made of public operator calls.

It keeps no state and reads no tensor's contents, so one recording of it serves every batch of as
many tokens.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from infini import ops
from infini.formats.packed import PackedWeight
from infini.models.batch import Activations, Batch
from infini.models.config import NO_ROPE, Config
from infini.models.kv_cache import LayerCache, LayerStates
from infini.models.recurrent import recur
from infini.models.rotary import RotaryTables
from infini.models.weights import Array, Experts, Layer, Matrix, Projection, Weights

_GATES = {"silu": "silu_and_mul", "gelu_tanh": "gelu_tanh_and_mul"}


class Model(NamedTuple):
    config: Config
    weights: Weights
    rotary: RotaryTables


def forward(
    model: Model, caches: list[LayerCache | LayerStates], batch: Batch, work: Activations
) -> None:
    """Embeds the batch's tokens, and runs the layers on them."""
    config, table = model.config, model.weights.embedding
    x, residual = work.x, work.residual
    if isinstance(table, PackedWeight):
        ops.quantized_embedding(batch.tokens, table, out=x)
    else:
        ops.cast(ops.embedding(batch.tokens, table), out=x)
    ops.fill(residual, 0.0, out=residual)
    if (scale := config.embedding_scale / config.residual_scale) != 1:
        ops.add(residual, x, alpha=scale, out=x)
    angles = [model.rotary.of_layer(number) for number in range(len(caches))]
    run_layers(config, model.weights.layers, angles, caches, batch, work)


def run_layers(
    config: Config,
    layers: Iterable[Layer],
    angles: Sequence[Array],
    caches: Sequence[LayerCache | LayerStates],
    batch: Batch,
    work: Activations,
) -> None:
    """Writes the new keys and values to their slots, and advances the states. The hidden states
    are `work.x + work.residual`, before and after. `angles` has each layer's rotary table.

    `infini.accelerate` runs this too, on the weights of a transformers model.
    """
    x, residual = work.x, work.residual
    for number, layer in enumerate(layers):
        ops.fused_add_rms_norm(x, residual, layer.attention_norm, config.residual_eps)
        if isinstance(cache := caches[number], LayerStates):
            weights = layer.recurrent
            assert weights is not None
            _project(x, layer.qkv, out=work.projected)
            recur(config, weights, cache, batch, work)
            _project(work.recalled, layer.attention_out, out=x)
        else:
            _project(x, layer.qkv, out=work.qkv)
            _attend(config, number, layer, angles[number], cache, batch, work)
            _project(work.attended.reshape(len(x), -1), layer.attention_out, out=x)
        if layer.output_norms:
            ops.rms_norm(x, layer.output_norms[0], config.eps, out=x)

        ops.fused_add_rms_norm(x, residual, layer.mlp_norm, config.residual_eps)
        if not layer.experts:
            _run_mlp(config, layer, work, out=x)
        elif layer.down:
            _run_shared_expert(config, layer, work)
            _run_experts(config, layer.experts, work)
            ops.add(x, work.shared, out=x)
        else:
            _run_experts(config, layer.experts, work)
        if layer.output_norms:
            ops.rms_norm(x, layer.output_norms[1], config.eps, out=x)


def logits(model: Model, work: Activations, rows: Array, out: Array) -> None:
    """Writes the logits that follow these rows of the batch that `forward` ran last."""
    x, residual = ops.embedding(rows, work.x), ops.embedding(rows, work.residual)
    ops.fused_add_rms_norm(x, residual, model.weights.norm, model.config.residual_eps)
    _linear(x, model.weights.head, None, out)
    if cap := model.config.logit_cap:
        ops.mul(out, 1 / cap, out=out)
        ops.tanh(out, out=out)
        ops.mul(out, cap, out=out)


def _attend(
    config: Config,
    number: int,
    layer: Layer,
    cos_sin: Array,
    cache: LayerCache,
    batch: Batch,
    work: Activations,
) -> None:
    q, k, key_bias = work.q, work.k, layer.key_bias
    if layer.head_norms:
        ops.rms_norm(q, layer.head_norms[0], config.eps, out=q)
        ops.rms_norm(k, layer.head_norms[1], config.eps, out=k)
    if config.ropes[number] is not NO_ROPE:
        ops.rotary_embedding(batch.positions, q, k, cos_sin, config.head_size, is_neox=True)
    write = ops.quantize_and_cache if cache.kind == "int8" else ops.reshape_and_cache_flash
    write(k, work.v, slot_mapping=batch.slots, **cache.tensors)
    ops.paged_attention(
        q,
        **cache.tensors,
        kv_cache_dtype=cache.kind,
        cu_seqlens_q=batch.query_starts,
        seq_lens=batch.lengths,
        block_table=batch.block_table,
        k_bias=key_bias,
        cos_sin_cache=None if key_bias is None else cos_sin,
        softmax_scale=config.attention_scale,
        window_size=(config.windows[number], 0),
        out=work.attended,
    )
    if config.traits.gates_attention:
        ops.sigmoid(work.attention_gate, out=work.attention_gate)
        ops.mul(work.attended, work.attention_gate, out=work.attended)


def _run_mlp(config: Config, layer: Layer, work: Activations, out: Array) -> None:
    _project(work.x, layer.gate_up, out=work.gate_up)
    getattr(ops, _GATES[config.traits.activation])(work.gate_up, out=work.gated)
    _project(work.gated, layer.down, out=out)


def _run_shared_expert(config: Config, layer: Layer, work: Activations) -> None:
    _run_mlp(config, layer, work, out=work.shared)
    if layer.shared_router:
        _project(work.x, layer.shared_router, out=work.shared_weight)
        ops.sigmoid(work.shared_weight, out=work.shared_weight)
        ops.mul(work.shared, work.shared_weight, out=work.shared)


def _run_experts(config: Config, experts: Experts, work: Activations) -> None:
    _linear(work.x, experts.router, None, work.router_logits)
    ops.topk_softmax(
        work.router_logits,
        renormalize=config.routing.renormalises,
        topk_weights=work.expert_weights,
        topk_indices=work.expert_ids,
        token_expert_indices=work.expert_sources,
    )
    ops.fused_moe(
        work.x,
        experts.gate_up,
        experts.down,
        topk_weights=work.expert_weights,
        topk_ids=work.expert_ids,
        activation=config.traits.activation,
        out=work.x,
    )


def _project(input: Array, projection: Projection, out: Array) -> None:
    """The outputs of the projection's matrices lie side by side."""
    start = 0
    for weight, bias in projection:
        stop = start + weight.shape[0]
        _linear(input, weight, bias, out[:, start:stop])
        start = stop


def _linear(input: Array, weight: Matrix, bias: Array | None, out: Array) -> None:
    if isinstance(weight, PackedWeight):
        ops.quantized_linear(input, weight, bias, out=out)
    else:
        ops.linear(input, weight, bias, out=out)
