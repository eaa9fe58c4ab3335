"""A hybrid model with changed keys or tensors is refused in a line that names its file, or runs.

Its layers differ, so its keys and shapes depend on each other more than another model's do.
"""

import functools
import json
import math
import tempfile
from pathlib import Path

import numpy as np

from infini.loaders.files import ModelError
from tests.support.gguf_files import write_gguf
from tests.support.gguf_models import convert, name_of
from tests.support.models import GRANITE_4, QWEN_3_5, QWEN_3_5_MOE, load

_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 2**30, 2**32 - 1, 0.5, 3.0, math.inf, math.nan),
    *("", "auto", "rope", [0, 0, 0], [2, 0, 2], [True] * 4, [0.5] * 3, ["mamba"] * 3),
]
_ONLY_IN_JSON = [[], {}, [[1]] * 3, [{}] * 3, {"rope_type": []}]


@functools.cache
def _original(architecture):
    with tempfile.TemporaryDirectory() as folder:
        model, metadata, tensors = convert(Path(folder), architecture)
        config = json.loads(Path(folder, "config.json").read_text())
        weights = Path(folder, "model.safetensors").read_bytes()
    return config, weights, name_of(model.config), metadata, tensors


def _with_changed_keys(values, keys, choices, chance):
    values = dict(values)
    for key in chance.sample(keys, chance.randint(1, 2)):
        doubled = values[key] * 2 if type(values[key]) is int else None
        values[key] = chance.choice((chance.choice(choices), values[chance.choice(keys)], doubled))
    return {key: value for key, value in values.items() if value is not None}


def _with_a_changed_tensor(tensors, chance):
    tensors, name = dict(tensors), chance.choice([name for name in tensors if "ssm" in name])
    data = tensors.pop(name)
    data = data[1] if isinstance(data, tuple) else data
    changed = chance.choice((data.T, data.ravel(), data[None], data[..., None], data[1:], -data))
    return tensors | {chance.choice((name, name, name.replace("blk.0", "blk.1"))): changed.copy()}


def check_hybrids(chance):
    """Returns whether the changed model was refused."""
    architecture = chance.choice((QWEN_3_5, QWEN_3_5_MOE, GRANITE_4))
    config, weights, name, metadata, tensors = _original(architecture)
    with tempfile.TemporaryDirectory() as folder:
        if chance.random() < 0.4:
            config = _with_changed_keys(config, list(config), _VALUES + _ONLY_IN_JSON, chance)
            Path(folder, "config.json").write_text(json.dumps(config))
            Path(folder, "model.safetensors").write_bytes(weights)
        else:
            if chance.random() < 0.7:
                keys = [key for key in metadata if key.startswith(name)]
                metadata = _with_changed_keys(metadata, keys, _VALUES, chance)
            else:
                tensors = _with_a_changed_tensor(tensors, chance)
            write_gguf(Path(folder, "model.gguf"), metadata, tensors, name)
        try:
            decoder = load(folder, 3, pack=True)
        except ModelError as error:
            assert str(error).startswith(folder), error  # noqa: PT017
            assert "\n" not in str(error), error  # noqa: PT017
            return True
    assert np.ptp(decoder.feed([7])) != 0
    return False
