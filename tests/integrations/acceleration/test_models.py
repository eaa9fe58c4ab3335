"""Accelerated transformers models compute what the stock ones do, and do it with our kernels."""

import copy

import pytest
import torch
import transformers

import infini
from infini.integrations.acceleration import attention, rotation
from tests.support.acceleration import (
    CACHE,
    DECODERS,
    assert_close,
    assert_same_output,
    make_model,
    make_pair,
    padding,
    tokens,
)

SDPA, FLASH = attention.OPERATORS
LEFT_PADDED = padding(left=(0, 7))


@pytest.mark.parametrize("architecture", DECODERS)
def test_every_part_of_a_decoder_runs_on_our_kernels(architecture, calls):
    stock, ours = make_pair(architecture)
    assert_same_output(stock, ours, tokens())
    norms = sum("RMSNorm" in type(module).__name__ for module in stock.modules())
    assert (calls["linear"], calls["rms_norm"], calls["rotary_embedding"]) == (15, norms, 2)
    assert calls[SDPA] + calls[FLASH] == 2
    assert calls["gelu" if "gemma" in architecture else "swiglu"] == 2


@pytest.mark.parametrize("architecture", [*DECODERS, "gpt2", "phi"])
def test_a_left_padded_batch_generates_the_same_logits(architecture, calls):
    stock, ours = make_pair(architecture)
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours.generate(tokens(), attention_mask=LEFT_PADDED, max_new_tokens=1)
    assert calls["linear"]
    if architecture == "gemma2":  # In float64, eager attention makes NaN of padding.
        stock.float()
    expected, actual = (
        model.generate(tokens(), attention_mask=LEFT_PADDED, **settings) for model in (stock, ours)
    )
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert calls[SDPA] == 0
    assert calls[FLASH]


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 20},
        {"cache_implementation": "static", "disable_compile": True},
        {"use_cache": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_ways_to_generate(architecture, settings, calls):
    def generate(model):
        torch.manual_seed(2)
        return model.generate(tokens(), attention_mask=LEFT_PADDED, max_new_tokens=6, **settings)

    stock, ours = make_pair(architecture)
    assert torch.equal(generate(ours), generate(stock))
    is_recorded = settings.keys() & {"num_beams", "do_sample"}
    expected = (2, 2, 0) if is_recorded else (12, 0, 0)
    assert (calls[FLASH], calls["paged_attention"], calls[SDPA]) == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_may_come_in_pieces(architecture, is_static):
    stock, ours = make_pair(architecture)
    if is_static:
        cache = transformers.StaticCache(config=ours.config, max_cache_len=20)
    else:
        cache = transformers.DynamicCache(config=ours.config)
    pieces = [ours(piece, **{CACHE: cache}).logits for piece in tokens().split([4, 1, 7, 1], dim=1)]
    assert_close(torch.cat(pieces, dim=1), stock(tokens()).logits)


@pytest.mark.skipif(CACHE != "cache", reason="this transformers has only one name for it")
def test_the_older_name_of_the_cache_is_understood():
    stock, ours = make_pair()
    layer, x = ours.model.layers[0], torch.randn(2, 3, 48)
    angles = ours.model.rotary_emb(x, torch.arange(3)[None])
    cache = transformers.DynamicCache(config=stock.config)
    with pytest.warns(FutureWarning):
        layer(x, attention_mask=None, position_embeddings=angles, past_key_values=cache)
    assert cache.get_seq_length() == 3


def _random_mask(heads):
    noise = torch.rand(2, heads, 13, 13, generator=torch.Generator().manual_seed(3))
    return (noise > 0.5) | torch.eye(13, dtype=torch.bool)


@pytest.mark.parametrize(
    "keywords",
    [
        {"attention_mask": padding(right=(0, 4))},
        {"attention_mask": padding(left=(2, 13))},
        {"attention_mask": torch.tensor([[1, 1, 0, 0, *[1] * 9], [1] * 13])},
        {"attention_mask": _random_mask(1)},
        {"attention_mask": _random_mask(4)},
        {"position_ids": torch.tensor([[*range(6), *range(7)]]), "use_cache": False},
        {"is_causal": False},
    ],
    ids=["right", "all padding", "holes", "any", "per head", "packed", "bidirectional"],
)
def test_other_masks_are_obeyed(keywords, calls):
    assert_same_output(*make_pair(), tokens(), **keywords)
    assert calls[SDPA] + calls[FLASH] == 2


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [None, padding(right=(0, 4))], ids=["no mask", "padded"])
def test_a_model_whose_configuration_is_not_causal(architecture, implementation, mask):
    settings = {"attn_implementation": implementation}
    stock, ours = make_pair(architecture, is_causal=False, **settings)
    causal = make_model(architecture, **settings)(tokens(), attention_mask=mask).logits
    expected, actual = (model(tokens(), attention_mask=mask) for model in (stock.float(), ours))
    assert_close(actual.logits, expected.logits)
    assert (actual.logits - causal).abs().max() > 0.1
    expected, actual = (model.generate(tokens(), max_new_tokens=8) for model in (stock, ours))
    assert torch.equal(actual, expected)


def test_a_mask_of_biases_takes_the_original_path(calls):
    stock, ours = make_pair()
    biases = torch.randn(2, 1, 13, 13)
    expected = stock(tokens(), attention_mask=biases.double()).logits
    assert_close(ours(tokens(), attention_mask=biases).logits, expected)
    assert calls[SDPA] + calls[FLASH] == 0


def test_a_mask_that_changes_in_place_is_read_again():
    stock, ours = make_pair()
    other = infini.accelerate(make_model())
    with torch.inference_mode():
        mask = torch.ones(2, 1, 13, 13, dtype=torch.bool).tril()
        for model, hidden in ((ours, 0), (ours, 1), (other, 2)):
            mask[..., :hidden] = False
            assert_same_output(stock, model, tokens(), attention_mask=mask)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda given: given["attention_mask"][..., 10:, :9].fill_(False),
        lambda given: given["position_embeddings"][1].zero_(),
    ],
    ids=["mask", "sines"],
)
def test_a_hook_may_change_a_mask_or_angles_in_place_within_a_pass(change, mode):
    def hook(module, arguments, keywords):
        change(keywords)

    pair = make_pair()
    for model in pair:
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    with mode():
        assert_same_output(*pair, tokens(), attention_mask=LEFT_PADDED)


def test_masks_and_angles_are_read_once_in_a_pass_and_not_kept(monkeypatch):
    reads = []
    for memo in (attention.band_of, rotation._table_of):
        derive = memo._derive
        monkeypatch.setattr(memo, "_derive", lambda *a, f=derive: reads.append(f) or f(*a))
        monkeypatch.setattr(memo, "_entries", {})
    make_pair(num_hidden_layers=3)[1](tokens(), attention_mask=LEFT_PADDED)
    assert len(reads) == 2
    assert not attention.band_of._entries
    assert not rotation._table_of._entries


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rotary_embeddings(rope, calls):
    pair = make_pair(rope_parameters={"rope_theta": 100.0, **rope}, attention_bias=True)
    assert_same_output(*pair, tokens(), position_ids=torch.arange(26).view(2, 13) + 2000)
    assert calls["rotary_embedding"] == 2


def test_angles_that_differ_between_the_halves_take_the_original_path(calls):
    pair = make_pair()
    for model in pair:
        model.model.rotary_emb.register_forward_hook(lambda _, x, y: (y[0].cumsum(-1) / 9, y[1]))
    assert_same_output(*pair, tokens())
    assert (calls["rotary_embedding"], calls[SDPA]) == (0, 2)


def test_attention_weights_and_hidden_states_can_be_asked_for():
    stock, ours = make_pair()
    for model in (stock, ours):
        model.set_attn_implementation("eager")
    asked = {"output_attentions": True, "output_hidden_states": True}
    expected, actual = stock(tokens(), **asked), ours(tokens(), **asked)
    for field in ("attentions", "hidden_states"):
        assert_close(torch.stack(actual[field]), torch.stack(expected[field]))


def test_eager_attention_keeps_its_values_for_padding():
    stock, ours = make_pair(attn_implementation="eager")
    assert_same_output(stock.float(), ours, tokens(), attention_mask=LEFT_PADDED)


def test_dropout_draws_the_same_numbers():
    stock = make_model(attention_dropout=0.5).train()
    results = []
    for model in (stock, infini.accelerate(copy.deepcopy(stock))):
        torch.manual_seed(4)
        results.append(model(tokens()).logits)
    assert_close(*results)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_encoders(architecture, calls):
    pair = make_pair(architecture, transformers.AutoModel)
    assert_same_output(*pair, tokens())
    assert_same_output(*pair, tokens(), attention_mask=padding(right=(0, 6)))
    assert (calls[SDPA], calls[FLASH], calls["layer_norm"]) == (2, 2, 10)
    assert not calls["gelu"]  # The product applies it.


def test_cross_attention(calls):
    stock, ours = make_pair("gpt2", add_cross_attention=True)
    states, mask = torch.randn(2, 6, 48), padding(right=(0, 2), length=6)
    expected = stock(tokens(), encoder_hidden_states=states.double(), encoder_attention_mask=mask)
    actual = ours(tokens(), encoder_hidden_states=states, encoder_attention_mask=mask)
    assert_close(actual.logits, expected.logits)
    assert calls[SDPA] + calls[FLASH] == 4


def test_smollm2_in_bfloat16_is_no_further_from_float32_than_the_stock_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The sky is blue because air scatters short waves of light more than it does long ones."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = load(name, dtype=torch.float32)(ids).logits
    model = load(name, dtype=torch.bfloat16)
    stock_error = (model(ids).logits - exact).norm()
    assert (infini.accelerate(model)(ids).logits - exact).norm() <= stock_error
