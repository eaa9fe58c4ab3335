"""Reads a draft model, and checks that it goes with the main one."""

import warnings
from typing import Literal, NamedTuple

from infini.loaders.config import read_config
from infini.loaders.files import ModelError
from infini.loaders.sources import open_model
from infini.loaders.text import Text
from infini.loaders.weights import read_weights
from infini.models.config import Config
from infini.models.weights import Weights


class DraftWeights(NamedTuple):
    config: Config
    weights: Weights


Draft = DraftWeights | Literal["lookup"] | None


def read_draft(source: str | None, config: Config, text: Text) -> Draft:
    """`source` is "lookup" or a model, and `config` and `text` are the main model's.

    Float weights are quantised, which halves the time of a draft and can change no result.
    """
    if source is None or _is_recurrent(config, "the model"):
        return None
    if source == "lookup":
        return "lookup"
    model = open_model(source)
    own = read_config(model)
    if difference := _difference(_spellings(Text(model)), _spellings(text)):
        raise ModelError(f"the draft {source} needs the model's vocabulary, but {difference}")
    if _is_recurrent(own, f"the draft {source}"):
        return None
    return DraftWeights(own, read_weights(model, own, None, "q8_0", pack=True, keep_quantized=True))


def _is_recurrent(config: Config, subject: str) -> bool:
    if config.recurrence.layers:
        why = "has recurrent layers, whose state cannot take back a wrong draft"
        warnings.warn(f"drafts are turned off: {subject} {why}", stacklevel=5)
    return bool(config.recurrence.layers)


def _spellings(text: Text) -> dict[int, str]:
    """A GGUF file has plain spaces in some tokens where SentencePiece has its mark."""
    return {id: token.replace("\u2581", " ") for token, id in text.vocabulary().items()}


def _difference(draft: dict[int, str], model: dict[int, str]) -> str:
    if draft == model:
        return ""
    id = min(id for id in draft.keys() | model.keys() if draft.get(id) != model.get(id))
    ours, theirs = (f"{each[id]!r:.40}" if id in each else "missing" for each in (draft, model))
    return f"token {id} is {ours} in it and {theirs} in the model"
