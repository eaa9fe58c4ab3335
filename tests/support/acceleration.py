"""Tiny random models in pairs, stock and accelerated."""

import collections
import copy
import inspect
import re

import torch
import transformers

import infini
from tests.support.models import SIZES

WINDOW = 5
_LOCAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **_LOCAL},
    "qwen3": {"head_dim": 12},
    "gemma": {"head_dim": 12},
    "gemma2": {"head_dim": 12, "attn_logit_softcapping": 0.5, **_LOCAL},
    "gemma3_text": {"head_dim": 12, **_LOCAL},
}
T5 = {"d_kv": 12, "d_ff": 70, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu"}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "decoder_attention_heads": 4}
WHISPER |= {"decoder_layers": 2, "encoder_ffn_dim": 70, "decoder_ffn_dim": 70}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

CACHE = next(
    name
    for name in inspect.signature(transformers.LlamaModel.forward).parameters
    if name in ("cache", "past_key_values")
)
"""What this version of transformers calls it."""


def make_model(architecture="llama", loader=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    settings = {**SIZES, "pad_token_id": 0, **DECODERS.get(architecture, {}), **changes}
    if architecture == "gemma2":  # transformers' sdpa cannot cap scores.
        settings.setdefault("attn_implementation", "eager")
    model = loader.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    with torch.no_grad():  # As initialised, norms and biases would not show a mistake.
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name.lower() or "ln_" in name else 0, 0.2)
    return model.eval()


def make_pair(*arguments, **changes):
    """The stock model in float64, and an accelerated one in float32."""
    model = make_model(*arguments, **changes)
    stock = copy.deepcopy(model).double()
    stock.config._experts_implementation = "eager"  # The others have no float64.
    return stock, infini.accelerate(model)


def tokens(batch=2, length=13):
    return torch.randint(3, 250, (batch, length), generator=torch.Generator().manual_seed(1))


def padding(left=(0, 0), right=(0, 0), length=13):
    place = torch.arange(length)
    begin, end = torch.tensor(left)[:, None], length - torch.tensor(right)[:, None]
    return ((place >= begin) & (place < end)).long()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=1e-4)


def assert_same_output(stock, ours, *arguments, **keywords):
    assert_close(ours(*arguments, **keywords)[0], stock(*arguments, **keywords)[0])


def operators_run(function, *arguments, **keywords):
    """Returns the result, and how often each of our kernels ran for it."""
    counts = collections.Counter()
    with infini.profile() as profile:
        result = function(*arguments, **keywords)
    for row in profile.rows:
        counts[row.operator] += row.calls
    return result, counts


def in_float64(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def compare(stock, ours, **inputs):
    """Checks a pair's first output, and returns how often each of our kernels ran for it."""
    actual, counts = operators_run(ours, **inputs)
    assert_close(actual[0], stock(**in_float64(inputs))[0])
    return counts


def assert_log_is_true(caplog, ran):
    """An operator of each replaced class has run, and no other. Returns those classes' names."""
    lines = re.findall(r"replaced \d+ (\w+)(?: on \w+)?: (.*)", caplog.text)
    claims = [(name, set(operators.split(", "))) for name, operators in lines]
    assert not (idle := [name for name, operators in claims if not operators & ran]), idle
    assert not (unclaimed := ran.difference(*(operators for _, operators in claims))), unclaimed
    return {name for name, _ in claims}
