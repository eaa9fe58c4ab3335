"""The settings with which a model's publisher has it generate."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from infini.loaders.fields import Fields
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile

_FILE = "generation_config.json"
_OF_TRANSFORMERS = {"temperature": 1.0, "top_k": 50}
_SAMPLING_KEYS = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_KEYS = {
    **_SAMPLING_KEYS,
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
    "stop": "stop_strings",
}
_GGUF_SAMPLING_KEYS = {
    name: "general.sampling." + ("temp" if name == "temperature" else name)
    for name in _SAMPLING_KEYS
}
_GGUF_KEYS = {**_GGUF_SAMPLING_KEYS, "repetition_penalty": "general.sampling.penalty_repeat"}
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "sequence_bias", "bad_words_ids"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "dola_layers"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), 0),
    **dict.fromkeys(("general.sampling.mirostat", "general.sampling.xtc_probability"), 0),
}
"""Keys that change which tokens are chosen, each with the value at which it does nothing."""


def read_defaults(
    model: ModelFiles | GgufFile, checked: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """Returns arguments of `LLM.generate`. `checked(name, value)` returns or refuses each.

    As in transformers, a model is greedy unless it says `do_sample`, and `config.json` stands in
    for a missing file. GGUF has no such flag, so a file samples if it has a setting for that.
    """
    if isinstance(model, GgufFile):
        file, keys = "metadata", _GGUF_KEYS
        fields = Fields(model, file, model.metadata)
        samples = any(key in fields.values for key in _GGUF_SAMPLING_KEYS.values())
    else:
        file, keys = _FILE if model.find(_FILE) else "config.json", _KEYS
        fields = Fields(model, file, model.read_json(file))
        samples = fields.flag("do_sample")

    defaults: dict[str, Any] = dict(_OF_TRANSFORMERS)
    for name, key in keys.items():
        if fields.get(key) is not None:
            try:
                defaults[name] = checked(name, fields.get(key))
            except (TypeError, ValueError) as error:
                _warn(model, file, f"{key!r} is not applied: {error}")
    for key, neutral in _NOT_APPLIED.items():
        value = fields.get(key)
        if isinstance(value, np.ndarray) or (value and value != neutral):
            _warn(model, file, f"{key!r} is not applied, as the engine lacks that setting")
    return defaults if samples else defaults | {"temperature": 0.0}


def _warn(model: ModelFiles | GgufFile, file: str, problem: str) -> None:
    warnings.warn(str(model.error(file, problem)), stacklevel=5)
