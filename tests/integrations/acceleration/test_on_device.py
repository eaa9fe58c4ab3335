"""Accelerated models on an accelerator, against stock ones in float64 on the CPU.

`test_stand_in.py` runs these where there is none.
"""

import collections
import contextlib
import copy
import io
import logging
import warnings

import pytest
import torch

import infini
from infini.core import platforms

transformers = pytest.importorskip("transformers")

from tests.support.acceleration import (  # noqa: E402
    CACHE,
    DECODERS,
    assert_close,
    assert_log_is_true,
    make_model,
    padding,
    tokens,
)
from tests.support.models import FULL, GRANITE_4, LINEAR, QWEN_3_5, USUAL  # noqa: E402

pytestmark = pytest.mark.on_device

SDPA = "scaled_dot_product_attention"
LENGTH = 7
IDS, LEFT_PADDED = tokens(length=LENGTH), padding(left=(0, 3), length=LENGTH)
LLAMA = {"rms_norm": 5, "rotary_embedding": 2, SDPA: 2, "swiglu": 2}
"""The calls in one pass."""


@pytest.fixture
def device(platform):
    if platform is platforms.CPU:
        pytest.skip("needs an accelerator")
    return torch.device(platform.device_type, 0)


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs torch.cuda's streams and graphs")
    return device


def make(architecture="llama", *arguments, **changes):
    """All have the same sizes, so that Triton compiles little."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    return make_model(architecture, *arguments, **sizes | changes)


def make_pair(device, *arguments, quantize=None, **changes):
    ours = make(*arguments, **changes)
    stock = copy.deepcopy(ours).double()
    infini.accelerate(ours.to(device), quantize=quantize)
    stock.load_state_dict(ours.state_dict())
    return stock, ours


@contextlib.contextmanager
def kernels():
    """Counts the calls of each operator, which all have to be in slot 0."""
    counts = collections.Counter()
    with infini.profile() as profile:
        yield counts
    for row in profile.rows:
        assert row.slot == 0, row
        counts[row.operator] += row.calls


def waits(device, function, *arguments, **keywords):
    """How often the host waits for the device in a call, once that is warm."""
    set_mode = getattr(getattr(torch, device.type), "set_sync_debug_mode", None)
    if set_mode is None:
        pytest.skip("the plugin does not report waits")
    function(*arguments, **keywords)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            function(*arguments, **keywords)
        finally:
            set_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def run(model, **tensors):
    given = {name: x.to(model.device) for name, x in {"input_ids": IDS, **tensors}.items()}
    return model(**given, use_cache=False)[0].cpu()


def compare(stock, ours, **tensors):
    """Returns our calls."""
    with kernels() as counts:
        actual = run(ours, **tensors)
    assert_close(actual, run(stock, **tensors))
    return counts


def assert_near(actual, expected):
    """For 16-bit floats, or activations that are rounded to 8 bits."""
    assert (actual.double() - expected).norm() < 0.06 * expected.norm()


def generate(model, **settings):
    ids, mask = IDS.to(model.device), LEFT_PADDED.to(model.device)
    asked = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    result = model.generate(ids, attention_mask=mask, max_new_tokens=3, **asked | settings)
    return torch.stack(result.logits)


@pytest.mark.parametrize("architecture", DECODERS)
def test_decoders_generate_from_a_padded_batch(device, architecture):
    stock, ours = make_pair(device, architecture)
    with kernels() as counts:
        actual = generate(ours).cpu()
    # In float64, eager attention makes NaN of padding.
    assert_close(actual, generate(stock.float() if architecture == "gemma2" else stock))
    expected = LLAMA | {"rms_norm": sum("RMSNorm" in type(m).__name__ for m in stock.modules())}
    expected["swiglu"] *= "gemma" not in architecture
    expected[SDPA] *= architecture != "gemma2"
    assert counts == {name: 3 * count for name, count in expected.items() if count}


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=lambda settings: next(iter(settings)),
)
def test_ways_to_generate(device, settings):
    stock, ours = make_pair(device, num_hidden_layers=1)
    with kernels() as counts:
        actual = generate(ours, **settings).cpu()
    assert_close(actual, generate(stock, **settings))
    assert counts[SDPA] == counts["rotary_embedding"] == 3


@pytest.mark.parametrize(
    ("architecture", "calls"), [("gpt2", {SDPA: 2, "gelu": 2}), ("bert", {SDPA: 2})]
)
def test_what_torch_does_in_one_kernel_is_left_to_it(device, architecture, calls):
    pair = make_pair(device, architecture, transformers.AutoModel)
    assert compare(*pair, attention_mask=padding(right=(0, 3), length=LENGTH)) == calls


def test_masks_and_positions_of_any_kind(device):
    stock, ours = make_pair(device)
    noise = torch.randn(2, 4, LENGTH, LENGTH, generator=torch.Generator().manual_seed(3))
    for tensors in (
        {},
        {"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1, 1], [1] * 7])},
        {"attention_mask": (noise > 0) | torch.eye(LENGTH, dtype=torch.bool)},
        {"position_ids": torch.arange(2 * LENGTH).view(2, -1) + 500},
    ):
        assert compare(stock, ours, **tensors) == LLAMA
    with kernels() as counts:
        actual = run(ours, attention_mask=noise)
    assert_close(actual, run(stock, attention_mask=noise.double()))
    assert counts == LLAMA


def test_eager_attention_keeps_its_values_for_padding(device):
    stock, ours = make_pair(device, attn_implementation="eager")
    assert compare(stock.float(), ours, attention_mask=LEFT_PADDED) == LLAMA


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_no_further_from_float64_than_the_stock_model(device, dtype):
    model = make().to(dtype)
    exact = run(copy.deepcopy(model).double(), attention_mask=LEFT_PADDED)
    theirs = run(model.to(device), attention_mask=LEFT_PADDED)
    infini.accelerate(model)
    with kernels() as counts:
        ours = run(model, attention_mask=LEFT_PADDED)
    assert (ours.dtype, counts) == (dtype, LLAMA)
    is_token = LEFT_PADDED.bool()
    assert (ours - exact)[is_token].norm() <= (theirs - exact)[is_token].norm()


@pytest.mark.parametrize(
    ("architecture", "changes", "mode"),
    [
        ("llama", {}, torch.inference_mode),
        ("gemma3_text", {"attn_implementation": "eager"}, torch.no_grad),
    ],
    ids=["sdpa", "eager"],
)
def test_the_host_waits_no_more_often_than_for_the_stock_model(device, architecture, changes, mode):
    stock, ours = make_pair(device, architecture, **changes)
    stock.float().to(device)
    with mode():
        assert 0 < waits(device, generate, ours) <= waits(device, generate, stock)
        mask = torch.zeros(2, 1, LENGTH, LENGTH, device=device)
        assert waits(device, ours, IDS.to(device), attention_mask=mask, use_cache=False) == 0


def _skew(cos):
    return cos.copy_(cos.cumsum(-1) / 9)


def _skew_keyword(module, arguments, keywords):
    _skew(keywords["position_embeddings"][0])


class _Skewed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        if "position_embeddings" in keywords:
            _skew_keyword(self, arguments, keywords)
            return self.inner(*arguments, **keywords)
        cos, sin = self.inner(*arguments, **keywords)
        return _skew(cos), sin


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.rotary_emb.register_forward_hook(lambda _, x, y: (_skew(y[0]), y[1])),
        lambda m: setattr(m, "rotary_emb", _Skewed(m.rotary_emb)),
        lambda m: setattr(m.rotary_emb, "forward", _Skewed(m.rotary_emb.forward).forward),
        lambda m: m.layers[1].register_forward_pre_hook(_skew_keyword, with_kwargs=True),
        lambda m: m.layers[0].self_attn.register_forward_hook(
            lambda module, x, keywords, y: _skew_keyword(module, x, keywords), with_kwargs=True
        ),
        lambda m: m.layers.__setitem__(1, _Skewed(m.layers[1])),
    ],
)
def test_angles_that_other_code_could_change_take_the_original_rotation(device, change):
    pair = make_pair(device)
    for model in pair:
        change(model.model)
    with torch.inference_mode():
        assert compare(*pair).keys() == LLAMA.keys() - {"rotary_embedding"}


def test_asking_for_hidden_states_keeps_the_kernels(device):
    stock, ours = make_pair(device)
    with kernels() as counts:
        actual = ours(IDS.to(device), output_hidden_states=True).hidden_states
    expected = stock(IDS, output_hidden_states=True).hidden_states
    assert_close(torch.stack(actual).cpu(), torch.stack(expected))
    assert counts == LLAMA


def _pickled(model, **options):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def test_a_model_may_be_moved_copied_and_restored(device):
    stock, ours = make_pair("cpu")
    assert compare(stock, ours)["linear"] == 15
    assert compare(stock, ours.to(device)) == LLAMA
    assert compare(stock, _pickled(ours)) == LLAMA
    assert compare(stock, _pickled(ours, map_location="cpu"))["linear"] == 15
    assert compare(stock, ours.cpu())["linear"] == 15
    assert compare(stock, infini.restore(ours.to(device))) == {}


@pytest.mark.parametrize("is_accelerated_first", [False, True])
def test_a_device_map_over_the_device_and_the_disk(device, is_accelerated_first, tmp_path, caplog):
    hugging_face = pytest.importorskip("accelerate")
    ours = make()
    stock = copy.deepcopy(ours).double()
    places = dict.fromkeys(["lm_head", *(f"model.{n}" for n, _ in ours.model.named_children())])
    places = {name: str(device) for name in places if name != "model.layers"}
    places |= {"model.layers.0": str(device), "model.layers.1": "disk"}
    if is_accelerated_first:
        infini.accelerate(ours)
    hugging_face.dispatch_model(ours, places, offload_dir=tmp_path)
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(ours)
    assert f"replaced 5 LlamaRMSNorm on {device.type}: rms_norm" in caplog.text
    assert compare(stock, ours, attention_mask=LEFT_PADDED) == LLAMA
    assert compare(stock, infini.restore(ours)) == {}


def test_a_model_that_is_split_between_the_device_and_the_cpu(device):
    def move(module, arguments, keywords):
        to = next(module.parameters()).device
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(to), (arguments, keywords)
        )

    stock, ours = make_pair(device)
    for part in (ours.model.layers[1].cpu(), ours.model.norm):
        part.register_forward_pre_hook(move, with_kwargs=True)
    with kernels() as counts:
        actual = generate(ours).cpu()
    assert_close(actual, generate(stock))
    assert (counts["rms_norm"], counts["linear"], counts[SDPA]) == (3 * 5, 3 * 7, 3)


def test_the_log_says_what_runs_on_the_device(device, caplog):
    with caplog.at_level(logging.INFO, "infini"):
        make_pair(device)
    assert [line.replace(f" on {device.type}:", " there:") for line in caplog.messages] == [
        f"accelerate: replaced 2 LlamaAttention there: rotary_embedding, {SDPA}",
        "accelerate: replaced 2 LlamaMLP there: swiglu",
        "accelerate: replaced 2 SiLUActivation there: swiglu",
        "accelerate: replaced 5 LlamaRMSNorm there: rms_norm",
        "accelerate: left 15 Linear there: our kernels would save it no launch"
        " (82.2% of the weights)",
        "accelerate: left 1 Embedding there: it only copies rows (17.5% of the weights)",
        "accelerate: left 1 LlamaRotaryEmbedding there: it is not recognised",
    ]


def test_torchs_fused_layer_is_logged_as_left(device, caplog):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).to(device)
    with caplog.at_level(logging.INFO, "infini"):
        infini.accelerate(layer, quantize="q8_0")
    assert "accelerate: replaced" not in caplog.text
    assert f"left 2 Linear on {device.type}: torch's fused encoder layer" in caplog.text


@pytest.mark.parametrize("architecture", [QWEN_3_5, GRANITE_4])
def test_a_hybrid_keeps_its_own_recurrent_layers(device, architecture, caplog):
    layers = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "num_local_experts": 0}
    with caplog.at_level(logging.INFO, "infini"):
        stock, ours = make_pair(device, architecture, **USUAL[architecture] | layers)
    ran = compare(stock, ours)
    assert len(assert_log_is_true(caplog, set(ran))) == 4


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_default_device_changes_nothing(device, quantize):
    _, ours = make_pair(device, quantize=quantize, num_hidden_layers=1)
    with kernels() as usual:
        expected = run(ours)
    other = make(num_hidden_layers=1).to(device)
    with device:
        infini.accelerate(other, quantize=quantize)
        with kernels() as counts:
            assert torch.equal(run(other), expected)
    assert counts == usual


def test_autocast_gives_the_stock_models_results(device):
    stock, ours = make_pair(device)
    with torch.autocast(device.type, torch.bfloat16), kernels() as counts:
        expected, actual = run(stock.float().to(device)), run(ours)
    assert (actual.dtype, counts) == (torch.bfloat16, {})
    assert torch.equal(actual, expected)
    with torch.autocast("cpu", torch.bfloat16), kernels() as counts:
        run(ours)
    assert counts == LLAMA


def test_gradients_come_from_the_original_code(device):
    pair = make_pair(device, attn_implementation="eager")
    with torch.enable_grad(), kernels() as counts:
        for model in pair:
            run(model).square().mean().backward()
    assert_close(*(model.model.embed_tokens.weight.grad.cpu() for model in pair))
    assert not counts


def _formats(model):
    return {name: w.form[0] for name, w in model.named_parameters() if hasattr(w, "form")}


def test_quantising_on_the_device_or_before_moving_there(device):
    changes = {"tie_word_embeddings": True, "num_hidden_layers": 1}
    stock, ours = make_pair(device, quantize="q4_0", **changes)
    moved = infini.accelerate(make(**changes), quantize="q4_0").to(device)
    with kernels() as counts:
        logits = run(ours)
    assert (counts["quantized_linear"], counts["quantized_embedding"], counts[SDPA]) == (8, 1, 1)
    assert_near(logits, run(stock))
    assert torch.equal(run(moved), logits)
    mask = torch.zeros(1, 1, 1, 1, device=device)
    assert waits(device, ours, IDS[:1, :1].to(device), attention_mask=mask, use_cache=False) == 0
    for other in (moved, _pickled(ours), _pickled(ours).cpu()):
        assert len(_formats(other)) == 8
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert other.lm_head.weight.held.device == other.device
    assert_near(run(other), run(stock))
    assert compare(stock, infini.restore(ours)) == {}
    assert (ours.device, _formats(ours)) == (device, {})


def test_a_quantised_layer_under_autocast(device):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 48).to(device), torch.randn(3, 64)
    infini.accelerate(layer, quantize="q8_0")
    with torch.autocast(device.type, torch.bfloat16), kernels() as counts:
        actual = layer(x.to(device)).cpu()
    assert (actual.dtype, counts) == (torch.bfloat16, {"quantized_linear": 1})
    assert_near(actual, torch.addmm(layer.bias.cpu(), x, layer.state_dict()["weight"].cpu().T))


@pytest.mark.parametrize(("quantize", "products"), [(None, 0), ("q4_0", 8)])
def test_a_compiled_model_is_one_graph_that_keeps_packed_products(device, quantize, products):
    stock, ours = make_pair(device, quantize=quantize, num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with kernels() as counts:
        actual = run(compiled, attention_mask=LEFT_PADDED)
    (assert_near if quantize else assert_close)(actual, run(stock, attention_mask=LEFT_PADDED))
    assert counts["quantized_linear"] == products
    assert counts.keys() <= {"quantized_linear", "quantized_embedding"}


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_step_with_a_static_cache_can_be_captured(cuda, quantize):
    """Capture also fails if a step waits for the device, or leaves the current stream."""
    stock, ours = make_pair(cuda, quantize=quantize)
    cache, ids = transformers.StaticCache(config=ours.config, max_cache_len=16), IDS.to(cuda)
    token, position = ids[:, :1].clone(), torch.zeros(1, 1, dtype=torch.long, device=cuda)

    def step():
        mask = (torch.arange(16, device=cuda) <= position).expand(2, 1, 1, 16)
        return ours(token, attention_mask=mask, position_ids=position, **{CACHE: cache}).logits

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), kernels() as counts:
        logits = step()
    assert LLAMA.items() <= counts.items()
    expected = run(stock)
    for place in range(1, LENGTH):
        token.copy_(ids[:, place, None])
        position.fill_(place)
        graph.replay()
        (assert_near if quantize else assert_close)(logits[:, 0].cpu(), expected[:, place])


def test_a_pass_follows_slow_work_on_the_current_stream(cuda):
    stock, ours = make_pair(cuda)
    ids, slow = IDS.to(cuda), torch.randn(4096, 4096, device=cuda)
    mask = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=cuda).tril()
    late = torch.zeros_like(ids)
    ours(late, attention_mask=mask)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            slow @ slow
        logits = ours(late.copy_(ids), attention_mask=mask).logits
    torch.cuda.synchronize()
    assert_close(logits.cpu(), run(stock))
