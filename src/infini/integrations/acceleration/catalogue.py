"""The module classes that are recognised. They are listed by name, so none has to be imported."""

from infini.integrations.acceleration import (
    blocks,
    decoding,
    encoder_layers,
    encoders,
    encoding,
    hybrids,
    layers,
    multihead,
    recurrent,
    rotation,
)
from infini.integrations.acceleration.replacement import Replacement

Kind = type[Replacement]


def _model(package: str, name: str) -> str:
    return f"transformers.models.{package}.modeling_{package}.{name}"


_FAMILIES: dict[str, tuple[Kind, Kind, Kind]] = {
    "Llama": (layers.RmsNorm, blocks.Attention, decoding.Model),
    "Mistral": (layers.RmsNorm, blocks.Attention, decoding.Model),
    "Qwen2": (layers.RmsNorm, blocks.Attention, decoding.Model),
    "Qwen3": (layers.RmsNorm, blocks.NormedAttention, decoding.Model),
    "Gemma": (layers.GemmaRmsNorm, blocks.Attention, rotation.Model),
    "Gemma2": (layers.GemmaRmsNorm, blocks.CappedAttention, rotation.Model),
    "Gemma3": (layers.GemmaRmsNorm, blocks.NormedAttention, rotation.Model),
}
_QWEN_HYBRID: dict[str, Kind] = {
    "RMSNorm": layers.GemmaRmsNorm,
    "RMSNormGated": recurrent.GatedNorm,
    "GatedDeltaNet": recurrent.GatedDeltaNet,
    "Attention": hybrids.GatedAttention,
    "MLP": blocks.GatedMlp,
    "DecoderLayer": blocks.DecoderLayer,
}
_HYBRIDS: dict[tuple[str, str], dict[str, Kind]] = {
    ("qwen3_5", "Qwen3_5"): _QWEN_HYBRID,
    ("qwen3_5_moe", "Qwen3_5Moe"): _QWEN_HYBRID,
    ("qwen3_next", "Qwen3Next"): _QWEN_HYBRID | {"GatedDeltaNet": recurrent.InterleavedDeltaNet},
    ("granitemoehybrid", "GraniteMoeHybrid"): {
        "RMSNorm": layers.RmsNorm,
        "RMSNormGated": recurrent.GroupedNorm,
        "MambaLayer": recurrent.Mamba2,
        "MLP": hybrids.JoinedMlp,
    },
}

FORWARDS: dict[str, Kind] = {
    "torch.nn.modules.linear.Linear": layers.Linear,
    "torch.nn.modules.conv.Conv1d": layers.Conv1d,
    "torch.nn.modules.conv.Conv2d": layers.Conv2d,
    "torch.nn.modules.normalization.LayerNorm": layers.LayerNorm,
    "torch.nn.modules.normalization.RMSNorm": layers.TorchRmsNorm,
    "torch.nn.modules.activation.GELU": layers.Gelu,
    "torch.nn.modules.activation.SiLU": layers.Silu,
    "torch.nn.modules.activation.MultiheadAttention": multihead.MultiheadAttention,
    "torch.nn.modules.transformer.TransformerEncoderLayer": encoders.EncoderLayer,
    "transformers.pytorch_utils.Conv1D": layers.TransposedLinear,
    "transformers.activations.GELUActivation": layers.Gelu,
    "transformers.activations.GELUTanh": layers.TanhGelu,
    "transformers.activations.NewGELUActivation": layers.NewGelu,
    "transformers.activations.SiLUActivation": layers.Silu,
    **{
        f"{home}.{family.prefix}{family.holder}": encoding.Encoder
        for home, family in encoder_layers.FAMILIES.items()
    },
    **{_model(family.lower(), f"{family}MLP"): blocks.GatedMlp for family in _FAMILIES},
    **{
        _model(family.lower(), f"{family}DecoderLayer"): blocks.DecoderLayer for family in _FAMILIES
    },
    **{
        _model(family.lower(), family + part): kind
        for family, kinds in _FAMILIES.items()
        for part, kind in zip(
            ("RMSNorm", "Attention", "TextModel" if family == "Gemma3" else "Model"),
            kinds,
            strict=True,
        )
    },
    _model("granite", "GraniteModel"): decoding.Model,
    _model("granitemoe", "GraniteMoeModel"): decoding.MixtureModel,
    _model("mixtral", "MixtralModel"): decoding.MixtureModel,
    _model("qwen3_moe", "Qwen3MoeModel"): decoding.MixtureModel,
    **{
        _model(package, family + part): kind
        for (package, family), parts in _HYBRIDS.items()
        for part, kind in parts.items()
    },
}
"""Maps the qualified name of each recognised class to the replacement for its `forward`."""
