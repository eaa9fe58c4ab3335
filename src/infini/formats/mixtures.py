"""Chooses the format of each tensor of a model, as llama-quantize does."""

from infini.formats.table import FORMATS

MIXTURES = ("q8_0", "q4_0", "q4_k")
"""The mixtures of formats that a model can be quantised to. `q4_k` is llama-quantize's Q4_K_M."""
_WITH_SMALLER_BLOCKS = {"q4_k": "q5_0", "q6_k": "q8_0"}


def format_for(
    mixture: str, role: str, columns: int, layer: int = 0, layers: int = 1, experts: int = 0
) -> str:
    """Returns the format that a weight with this role gets in the mixture.

    The role "head" includes a tied embedding, and "k", "v", "o" and "down" are those projections.
    All other roles are treated alike. If no block size divides `columns`, the format is "f16".
    """
    is_sensitive = role == "head" or (
        mixture == "q4_k" and role in ("v", "down") and _gets_more_bits(layer, layers)
    )
    name = "q6_k" if is_sensitive and mixture != "q8_0" else mixture
    if experts == 8 and role in ("k", "v"):
        name = "q8_0"
    elif experts == 8 and role == "o" and mixture == "q4_k":
        name = "q5_0"  # llama-quantize uses Q5_K, which we cannot write. This has the same size.
    choices = name, _WITH_SMALLER_BLOCKS.get(name, name), "f16"
    return next(choice for choice in choices if FORMATS[choice].layout.fits(columns))


def _gets_more_bits(layer: int, layers: int) -> bool:
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
