import json
import random
import warnings

import numpy as np
import pytest
import transformers

from infini.engine.requests import checked_setting
from infini.loaders.files import ModelFiles
from infini.loaders.generation import read_defaults
from infini.loaders.gguf import GgufFile

GREEDY = {"temperature": 0, "top_k": 50}
CHOICES = {
    "do_sample": [True, False],
    "temperature": [0.7, 2],
    "top_k": [0, 20],
    "top_p": [0.8],
    "min_p": [0.05],
    "repetition_penalty": [1.1],
    "max_new_tokens": [77],
}


def defaults_of(folder, values, name="generation_config.json"):
    (folder / name).write_text(json.dumps(values))
    return read_defaults(ModelFiles(str(folder)), checked_setting)


def defaults_of_gguf(**values):
    file = GgufFile.__new__(GgufFile)
    file.source, file.tensors = "model.gguf", {}
    file.metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    return read_defaults(file, checked_setting)


def test_the_defaults_are_those_that_transformers_generates_with(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        keys = rng.sample(list(CHOICES), rng.randint(0, len(CHOICES)))
        ours = defaults_of(tmp_path, {key: rng.choice([None, *CHOICES[key]]) for key in keys})
        theirs = transformers.GenerationConfig.from_pretrained(tmp_path)
        theirs.update(**theirs._get_default_generation_params(), defaults_only=True)
        assert {"top_p": 1, "min_p": 0, "repetition_penalty": 1, "max_tokens": None} | ours == {
            "temperature": theirs.temperature if theirs.do_sample else 0,
            "top_k": theirs.top_k,
            "top_p": theirs.top_p,
            "min_p": theirs.min_p or 0,
            "repetition_penalty": theirs.repetition_penalty,
            "max_tokens": theirs.max_new_tokens,
        }


def test_config_json_stands_in_only_for_a_missing_file(tmp_path):
    stated = {"do_sample": True, "temperature": 0.5, "stop_strings": "end"}
    expected = {"temperature": 0.5, "top_k": 50, "stop": ("end",)}
    assert defaults_of(tmp_path, stated, "config.json") == expected
    assert defaults_of(tmp_path, {}) == GREEDY


def test_a_gguf_file_samples_if_it_has_a_setting_for_that():
    assert defaults_of_gguf() == GREEDY
    assert defaults_of_gguf(penalty_repeat=1.5) == GREEDY | {"repetition_penalty": 1.5}
    assert defaults_of_gguf(top_k=20) == {"temperature": 1, "top_k": 20}
    assert defaults_of_gguf(temp=0.5, min_p=0.25) == {
        "temperature": 0.5,
        "top_k": 50,
        "min_p": 0.25,
    }


@pytest.mark.parametrize("value", [-1.5, "x", [1, 2], {"a": 1}, float("nan")], ids=repr)
def test_a_setting_that_is_not_applied_gets_a_warning(value, tmp_path):
    for key in ("temperature", "top_k", "max_new_tokens", "num_beams", "no_repeat_ngram_size"):
        with pytest.warns(UserWarning, match=f"generation_config.json: '{key}' is not applied"):
            assert defaults_of(tmp_path, {key: value}) == GREEDY
    for key in ("penalty_repeat", "mirostat"):
        with pytest.warns(UserWarning, match=f"{key}' is not applied"):
            assert defaults_of_gguf(**{key: np.array([value] * 2)}) == GREEDY


def test_a_setting_that_does_nothing_gets_none(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        neutral = transformers.GenerationConfig._get_default_generation_params()
        assert defaults_of(tmp_path, neutral)["temperature"] == 0
