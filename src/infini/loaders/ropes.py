"""The rotary scalings, as transformers computes them, and their keys in `config.json`."""

import dataclasses
import math

import numpy as np

from infini.loaders.fields import Fields
from infini.models.architectures import Architecture
from infini.models.config import NO_ROPE, Frequencies, Rope

FULL, SLIDING = "full_attention", "sliding_attention"
_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


def unscaled(theta: float, channels: int) -> Frequencies:
    return theta ** -(np.arange(0, channels, 2, dtype=np.float64) / channels)


def yarn(
    theta: float,
    channels: int,
    factor: float,
    original: int,
    betas: tuple[float, float],
    truncates: bool,
) -> Frequencies:
    """Slows the pairs that turn fewer times than the second beta in the original context, keeps
    those that turn more often than the first, and blends in between. `theta` exceeds 1."""
    low, high = (channels / 2 * math.log(original / (beta * math.tau), theta) for beta in betas)
    if truncates:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, channels - 1)
    slowing: Frequencies = np.clip((np.arange(channels // 2) - low) / (high - low or 1e-3), 0, 1)
    return unscaled(theta, channels) * (1 - slowing + slowing / factor)


def yarn_amplitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def read_ropes(
    fields: Fields, options: Fields, traits: Architecture, head_size: int
) -> tuple[dict[str, Rope], int]:
    """Returns the rope of each type of layer, and the context that they serve."""
    context, theta = fields.size("max_position_embeddings"), fields.real("rope_theta", 10000)
    key = "position_embedding_type"
    if key in options.values and options.choice(key, ("rope", "nope"), "nope") == "nope":
        return {FULL: NO_ROPE}, context
    may_be_partial = _PARTIAL in options.values
    if not may_be_partial:
        fields.fixed(_PARTIAL, 1)
    if "rope_local_base_freq" in options.values:
        return _by_type_of_layer(fields, head_size, context, theta)
    settings = fields.nested("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    settings.unset(FULL, SLIDING)
    channels = head_size
    if fields.get(_ORIGINAL) is not None:
        settings = settings.having({**settings.values, _ORIGINAL: fields.get(_ORIGINAL)})
    if may_be_partial:
        holder = fields if settings.get(_PARTIAL) is None else settings
        channels = int(head_size * holder.real(_PARTIAL, 1))
        rule = f"to give an even number of a head's {head_size} channels"
        holder.require(channels % 2 == 0 and 0 < channels <= head_size, _PARTIAL, rule)
    else:
        settings.fixed(_PARTIAL, 1)
    if kind := traits.rope_aliases.get(str(settings.get("rope_type", settings.get("type")))):
        settings = settings.having({**settings.values, "rope_type": kind})
    rope, context = _read(settings, _TYPES, channels, context, theta)
    return {FULL: rope, SLIDING: rope}, context


def _by_type_of_layer(
    fields: Fields, head_size: int, context: int, theta: float
) -> tuple[dict[str, Rope], int]:
    both = fields.nested("rope_parameters")
    full, sliding = both.nested(FULL), both.nested(SLIDING)
    stated = full.values if both.values else {"rope_type": "default"}
    # transformers looks for `truncate` outside the two.
    outer = {"truncate": both.values.get("truncate", True)}
    full = full.having({**stated, **fields.nested("rope_scaling").values, **outer})
    for settings in (full, sliding):
        settings.fixed(_PARTIAL, 1)
    local_theta = fields.real("rope_local_base_freq")
    local, _ = _read(sliding, ("default", "linear"), head_size, context, local_theta)
    rope, context = _read(full, _TYPES, head_size, context, theta)
    return {FULL: rope, SLIDING: local}, context


def _read(
    settings: Fields, types: tuple[str, ...], channels: int, context: int, theta: float
) -> tuple[Rope, int]:
    kind = settings.choice("rope_type" if settings.get("rope_type") else "type", types, "default")
    theta = settings.real("rope_theta", theta)
    frequencies = unscaled(theta, channels)
    if kind == "default":
        return Rope(frequencies), context
    if kind == "linear":  # The stated context is the one before scaling.
        factor = settings.real("factor")
        return Rope(frequencies / factor), max(context, int(context * factor))
    original = settings.size(_ORIGINAL, context, least=2)
    if kind == "llama3":
        return Rope(_llama3(settings, frequencies, original)), context
    factor = settings.real("factor", context / original)
    if kind == "yarn":
        rope = _yarn(settings, theta, channels, factor, original)
        context = max(context, int(original * factor))
    else:
        short, long = (settings.reals(f"{k}_factor", channels // 2) for k in ("short", "long"))
        amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
        rope = Rope(frequencies / short, amplitude, frequencies / long, original)
    amplitude = settings.real("attention_factor", rope.amplitude)
    return dataclasses.replace(rope, amplitude=amplitude), context


def _llama3(settings: Fields, frequencies: Frequencies, original: int) -> Frequencies:
    """Slows the pairs that turn seldom in the original context, and blends in between."""
    low, high = settings.real("low_freq_factor"), settings.real("high_freq_factor")
    settings.require(high > low, "high_freq_factor", "to exceed 'low_freq_factor'")
    slowed, turns = frequencies / settings.real("factor"), frequencies * original / math.tau
    return slowed + (frequencies - slowed) * np.clip((turns - low) / (high - low), 0, 1)


def _yarn(settings: Fields, theta: float, channels: int, factor: float, original: int) -> Rope:
    def unless_zero(key: str, default: float) -> float:
        return settings.real(key) if settings.get(key) else default

    settings.require(theta > 1, "rope_theta", "to exceed 1")
    betas = unless_zero("beta_fast", 32), unless_zero("beta_slow", 1)
    truncates = settings.flag("truncate", "truncate" not in settings.values)
    above, below = unless_zero("mscale", 0), unless_zero("mscale_all_dim", 0)
    amplitude = yarn_amplitude(factor)
    if above and below:
        amplitude = yarn_amplitude(factor, above) / yarn_amplitude(factor, below)
    return Rope(yarn(theta, channels, factor, original, betas, truncates), amplitude)
