"""Each key of `config.json` that transformers reads is honoured, or refused by name.

The keys come from watching the installed transformers load and run a model, so a release that reads
a new one has it tried here.
"""

import dataclasses
import inspect
import itertools
import json
import math
import re

import numpy as np
import pytest
import torch
import transformers
from transformers import modeling_rope_utils
from transformers.activations import ACT2CLS

from infini.loaders.files import ModelError
from infini.models.architectures import ARCHITECTURES
from tests.support.calls import on_threads
from tests.support.models import (
    GRANITE_4,
    LINEAR,
    LLAMA3,
    LONGROPE,
    QWEN_3_5,
    QWEN_3_5_MOE,
    YARN,
    edit_json,
    load,
    save_model,
)

PROMPT, STEPS = [5, 200, 31, 9, 77, 140, 3, 18, 250, 64], [[12], [99]]
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
MODELS = {
    **{name: {"sliding_window": 7} for name in ("mistral", "mixtral", "phi3")},
    **dict.fromkeys(("qwen2", "qwen3"), WINDOW),
    "qwen3_moe": {"sliding_window": 7, "use_sliding_window": True},
    **{name: {**TWO_KINDS, "head_dim": 16} for name in (QWEN_3_5, QWEN_3_5_MOE)},
    GRANITE_4: {**TWO_KINDS, "position_embedding_type": "rope"},
}
ROPES = {
    **{kind: {**LLAMA3, "rope_type": kind} for kind in ("default", "linear", "llama3")},
    "yarn": {**YARN, "rope_theta": 500.0, "mscale": 1.5, "mscale_all_dim": 0.7, "truncate": True},
    "longrope": {**LONGROPE, "original_max_position_embeddings": 8},
}
ABSENT = object()
"""Stands for leaving the key out."""
OF_ANY_TYPE = [True, False, 4, "other", [SLIDING, FULL], {"1": {"rms_norm_eps": 0.5}}]
CHOICES = {
    "hidden_act": list(ACT2CLS),
    "hidden_activation": ["gelu_python_tanh", "gelu_new", "gelu", "silu", ABSENT],
    "model_type": [*ARCHITECTURES, "gemma"],
    "mlp_only_layers": [[1], [-1, 7], None],
    "partial_rotary_factor": [0.5, 0.4, 2.0],
    "short_factor": [[2.0] * 6, [2.0], ABSENT],
    "long_factor": [[2.0] * 6, [2.0], ABSENT],
    "rope_type": ["default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS],
    "layer_types": [[SLIDING, FULL], [FULL, FULL], [FULL, "chunked_attention"], ABSENT],
    "position_embedding_type": ["rope", "nope", "other", ABSENT],
    "time_step_limit": [[0.0, 0.01], [0.0, math.inf], ABSENT],
    "rope_scaling": [{"type": "linear", "factor": 3.0}, {FULL: LLAMA3, SLIDING: LLAMA3}],
}


def their_logits(folder, pieces=(PROMPT, *STEPS)):
    """`None` if the weights do not fit the configuration."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if any(report.values()):
        return None
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        outputs = [model(torch.tensor([piece]), cache=cache) for piece in pieces]
    return np.vstack([output[0][0, -1] for output in outputs])


def their_logits_with_no_past(folder):
    """With a window below 1, transformers' cache loses its first tokens at every step."""
    texts = itertools.accumulate([PROMPT, *STEPS])
    return np.vstack([their_logits(folder, [text]) for text in texts])


def keys_read(folder):
    """The attributes that are sought on a configuration, and the keys that its reader spells."""
    base, sought = transformers.PreTrainedConfig, set()
    lookup = base.__getattribute__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "__getattribute__", lambda c, key: sought.add(key) or lookup(c, key))
        their_logits(folder)
    kind = type(transformers.AutoConfig.from_pretrained(folder))
    source = inspect.getsource(base.__post_init__) + inspect.getsource(base.get_config_dict)
    source += inspect.getsource(kind.convert_rope_params_to_dict)
    source += inspect.getsource(kind.__post_init__)
    spelt = re.findall(r'(?:pop|get)\("(\w+)"|"(\w+)" in ', source)
    attributes = {key for key in sought if not hasattr(kind, key) and not key.startswith("_")}
    return attributes | set(map("".join, spelt)) | set(kind.attribute_map)


def declared_keys(*kinds):
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """For hundreds of tiny models, more threads only wait for each other."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    with on_threads(1):
        yield
    torch.set_num_threads(count)


@pytest.fixture(scope="module")
def shared_keys(tmp_path_factory):
    """Those that are read for Llama and no architecture declares. One model will do for them."""
    save(folder := tmp_path_factory.mktemp("llama"), "llama")
    keys = keys_read(folder) | declared_keys(transformers.PreTrainedConfig)
    assert keys >= {"is_causal", "rope_scaling", "transformers_weights", "configuration_files"}
    return keys - own_keys(*ARCHITECTURES) - {"model_type"}


def own_keys(*architectures):
    kinds = [transformers.CONFIG_MAPPING[architecture] for architecture in architectures]
    return declared_keys(*kinds) - declared_keys(transformers.PreTrainedConfig)


def other_values(key, value):
    if key in CHOICES:
        return CHOICES[key]
    if isinstance(value, bool):
        return [not value, ABSENT]
    if isinstance(value, int):
        return [value // 2, ABSENT, None]
    return [value * 100 + 0.5, ABSENT] if isinstance(value, float) else OF_ANY_TYPE


def changed(values, key, value):
    return {name: each for name, each in {**values, key: value}.items() if each is not ABSENT}


def fault(folder, key, config):
    """What is wrong with our answer to this configuration, if anything."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        decoder, refusal = load(folder, 16), None
    except ModelError as error:
        # Another architecture gives the other keys other meanings.
        blamed, refusal = config if key == "model_type" else [key], str(error)
        if any(repr(name) in refusal for name in blamed):
            return None
    try:
        expected = their_logits(folder)
    except Exception:  # Then transformers computes nothing that we could differ from.
        return None
    if expected is None:
        return None if refusal else "runs with weights that do not fit"
    if refusal:
        return None if "the two differ" in refusal else f"is refused, not by name: {refusal}"
    if decoder.config.context_key and key in (decoder.config.context_key, "model_type"):
        # A longer text is refused by name.
        pieces = [[token] for token in PROMPT[: decoder.config.context]]
        return None if agrees(decoder, their_logits(folder, pieces), pieces) else "is cut too late"
    if key == "sliding_window" and config.get(key) is False:
        expected = their_logits_with_no_past(folder)
    return None if agrees(decoder, expected) else "is ignored"


def agrees(decoder, expected, pieces=(PROMPT, *STEPS)):
    actual = np.vstack([decoder.feed(piece) for piece in pieces])
    return np.allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


def save(folder, architecture, **changes):
    save_model(folder, architecture, **{"head_dim": 12, **MODELS.get(architecture, {}), **changes})
    config = json.loads((folder / "config.json").read_text())
    assert agrees(load(folder, 16), their_logits(folder))
    return config


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[pytest.mark.slow] if traits.recurrence else [])
        for name, traits in ARCHITECTURES.items()
    ],
)
def test_every_key(architecture, shared_keys, tmp_path):
    config = save(tmp_path, architecture)
    keys = keys_read(tmp_path) | own_keys(architecture)
    foreign = own_keys(*ARCHITECTURES) - keys
    for value in (True, 3):
        (tmp_path / "config.json").write_text(json.dumps(config | dict.fromkeys(foreign, value)))
        assert agrees(load(tmp_path, 16), their_logits(tmp_path))
    if architecture == "llama":
        keys |= shared_keys | {"model_type"}
    else:
        keys -= shared_keys - {"rope_scaling", "rope_theta", "partial_rotary_factor", "layer_types"}
    faults = [
        f"{key}={value!r} {found}"
        for key in sorted(keys)
        for value in other_values(key, config.get(key))
        if (found := fault(tmp_path, key, changed(config, key, value)))
    ]
    assert not faults


@pytest.mark.parametrize("kind", ROPES)
def test_every_key_of_the_rope(kind, tmp_path):
    config = save(tmp_path, "llama", rope_parameters=LLAMA3)
    rope, faults = ROPES[kind], []
    for key in modeling_rope_utils.RopeParameters.__annotations__:
        for value in other_values(key, rope[key]) if key in rope else [0.5]:
            inside = {**config, "rope_parameters": changed(rope, key, value)}
            beside = changed({**config, "rope_parameters": rope}, key, value)
            for place, each in (("inside", inside), ("beside", beside)):
                if found := fault(tmp_path, key, each):
                    faults.append(f"{key}={value!r} {place} {found}")
    assert not faults


@pytest.mark.parametrize(
    ("stated", "context"),
    [
        ({"sliding_window": 12}, 12),
        ({"sliding_window": 12, "use_sliding_window": False}, 12),
        ({"sliding_window": 16, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}, 16),
        ({"sliding_window": 4096}, 16),
        ({"sliding_window": 4, "layer_types": [FULL, FULL]}, 16),
        ({"sliding_window": 1}, 16),
    ],
    ids=str,
)
def test_a_llama_runs_until_transformers_would_slide_its_cache(stated, context, tmp_path):
    save_model(tmp_path, max_position_embeddings=16)
    edit_json(tmp_path / "config.json", **stated)
    decoder = load(tmp_path, 16)
    assert decoder.config.context == context
    assert agrees(decoder, their_logits(tmp_path))


@pytest.mark.parametrize("window", [0, -1, False], ids=str)
def test_a_llama_with_a_window_below_one_has_none(window, tmp_path):
    save_model(tmp_path, max_position_embeddings=16)
    edit_json(tmp_path / "config.json", sliding_window=window)
    decoder = load(tmp_path, 16)
    assert decoder.config.context == 16
    assert agrees(decoder, their_logits_with_no_past(tmp_path))


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [("auto", "float16"), ("int8", "float16"), ("other", "float16"), ("torch.float32", "float32")],
)
def test_a_dtype_that_transformers_rejects_does_not_stop_a_model(stated, dtype, tmp_path):
    save_model(tmp_path, dtype=torch.float16)
    edit_json(tmp_path / "config.json", dtype=None, torch_dtype=stated)
    with pytest.raises((AttributeError, ValueError), match=stated):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert load(tmp_path, 16, dtype=None).weights.dtype.name == dtype


@pytest.mark.parametrize(
    "stated",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16", "torch_dtype": "float32"},
        {"dtype": None, "torch_dtype": "float"},
        {"dtype": None},
        {"dtype": {"": "bfloat16"}},
    ],
    ids=str,
)
def test_the_automatic_dtype_is_that_of_transformers(stated, tmp_path):
    save_model(tmp_path, dtype=torch.float16)
    edit_json(tmp_path / "config.json", **stated)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").dtype
    assert f"torch.{load(tmp_path, 16, dtype=None).weights.dtype}" == str(theirs)
