"""`accelerate(model, quantize=...)`, against a stock model that holds the same rounded weights."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import transformers

import infini
from infini.integrations.acceleration import decoding
from tests.support.acceleration import (
    CACHE,
    EXPERTS,
    assert_close,
    make_model,
    operators_run,
    tokens,
)

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}


def make_pair(architecture="llama", quantize="q4_0", **changes):
    """The stock model in float64 with the weights that the quantised one has, and that one."""
    ours = make_model(architecture, **SIZES | changes)
    stock = copy.deepcopy(ours).double()
    stock.config._experts_implementation = "eager"  # The others have no float64.
    stock.load_state_dict(infini.accelerate(ours, quantize=quantize).state_dict())
    return stock, ours


def formats(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: weight.form[0] for name, weight in named if hasattr(weight, "form")}


def assert_near_logits(actual, expected, least=1e-4):
    """Rounding the activations moves them by a percent or two."""
    error = (actual.double() - expected).square().mean().sqrt() / expected.std()
    assert least < error < 0.06


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2"])
def test_every_product_runs_on_packed_weights(architecture, monkeypatch):
    stock, ours = make_pair(architecture, head_dim=16)
    monkeypatch.setattr(type(ours.lm_head.weight), "dequantize", None)
    monkeypatch.setattr(infini.ops, "linear", None)
    assert_near_logits(ours(tokens()).logits, stock(tokens()).logits)


def test_the_weights_are_those_of_gguf_and_their_floats_are_freed():
    gguf = pytest.importorskip("gguf")
    from tests.support.packed import gguf_type, values_of

    model = make_model(**SIZES)
    weight = model.model.layers[0].mlp.up_proj.weight
    expected = values_of("q4_0", gguf.quants.quantize(weight.detach().numpy(), gguf_type("q4_0")))
    weight = weakref.ref(weight)
    infini.accelerate(model, quantize="q4_0")
    gc.collect()
    assert weight() is None
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, torch.from_numpy(expected))


@pytest.mark.parametrize("is_tied", [False, True])
def test_each_weight_gets_the_format_of_llama_quantize(is_tied):
    _, ours = make_pair(quantize="q4_k", tie_word_embeddings=is_tied)
    found = formats(ours)
    assert len(found) == 2 + 2 * 7
    assert [found[f"model.layers.{n}.mlp.down_proj.weight"] for n in range(2)] == ["q4_k", "q6_k"]
    assert [found[f"model.layers.{n}.self_attn.v_proj.weight"] for n in range(2)] == [
        "q5_0",
        "q8_0",
    ]
    assert found["lm_head.weight"] == "q8_0"
    assert found["model.embed_tokens.weight"] == ("q8_0" if is_tied else "q5_0")
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == is_tied


def test_single_tokens_run_joined(monkeypatch):
    stock, ours = make_pair()
    runs, run = [], decoding._Runner._replay
    monkeypatch.setattr(decoding._Runner, "_replay", lambda *given: runs.append(1) or run(*given))
    cache = transformers.DynamicCache(config=ours.config)
    logits = [ours(piece, **{CACHE: cache}).logits for piece in tokens().split([11, 1, 1], dim=1)]
    assert len(runs) == 2
    assert_near_logits(torch.cat(logits[1:], 1), stock(tokens()).logits[:, 11:])


def experts_pair(architecture="mixtral", **changes):
    """Each token goes to all the experts, so that rounding cannot change its route."""
    return make_pair(architecture, **EXPERTS | {"num_experts_per_tok": 4} | changes)


@pytest.mark.parametrize("architecture", ["granitemoe", "mixtral"])
def test_experts_are_packed_for_prompts_and_for_single_tokens(architecture, monkeypatch):
    # Granite's default does not scale the scores, which makes a random model chaotic.
    stock, ours = experts_pair(architecture, quantize="q8_0", attention_multiplier=0.25)
    assert sum("experts" in name for name in formats(ours)) == 4
    monkeypatch.setattr(type(ours.lm_head.weight), "dequantize", None)
    cache = {CACHE: transformers.DynamicCache(config=ours.config)}
    prompt = ours(tokens()[:, :12], **cache).logits
    step, counts = operators_run(ours, tokens()[:, 12:], **cache)
    assert (counts["fused_moe"], counts["topk_softmax"]) == (2, 2)
    assert_near_logits(torch.cat((prompt, step.logits), 1), stock(tokens()).logits)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_original_code_of_packed_experts_sees_their_rounded_values(implementation):
    stock, ours = experts_pair()
    ours.config._experts_implementation = implementation
    with torch.enable_grad():
        assert_near_logits(ours(tokens()).logits, stock(tokens()).logits.detach(), least=0)


def test_packed_experts_work_across_a_graph_break():
    stock, ours = experts_pair()
    ours.config._experts_implementation = "eager"
    logits = torch.compile(ours, backend="eager")(tokens(), use_cache=False).logits
    assert_near_logits(logits, stock(tokens()).logits)


def test_packed_experts_are_copied_converted_and_restored():
    stock, ours = experts_pair(quantize="q4_k", num_local_experts=8, num_experts_per_tok=8)
    before, name = formats(ours), "model.layers.1.mlp.experts.down_proj"
    assert (before[name], before["model.layers.0.self_attn.k_proj.weight"]) == ("q6_k", "q8_0")
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(tokens()).logits, ours(tokens()).logits)
        assert formats(infini.accelerate(twin.bfloat16(), quantize="q4_k")) == before
        assert twin(tokens()).logits.dtype is torch.bfloat16
    assert not formats(twin.to("meta"))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        ours.get_parameter(name)[1].zero_()
    assert torch.equal(infini.restore(ours).get_parameter(name), stock.get_parameter(name).float())
    assert not formats(ours)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("mixtral", {"intermediate_size": 48}), ("mixtral", {"hidden_act": "tanh"}), ("gpt_oss", {})],
)
def test_experts_that_our_kernel_would_not_read_keep_their_floats(architecture, changes):
    assert not any("experts" in name for name in formats(experts_pair(architecture, **changes)[1]))


def test_gradients_use_the_rounded_weights():
    stock, ours = make_pair()
    with torch.enable_grad():
        for model in (stock, ours):
            model(tokens()).logits.mean().backward()
    name = "model.layers.0.input_layernorm.weight"
    assert_close(ours.get_parameter(name).grad, stock.get_parameter(name).grad)


def test_autocast_and_a_change_of_dtype():
    stock, ours = make_pair(quantize="q8_0")
    expected, before = stock(tokens()).logits, formats(ours)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near_logits(ours(tokens()).logits, expected)
    logits = ours.half()(tokens()).logits
    assert (logits.dtype, ours.dtype, formats(ours)) == (torch.float16, torch.float16, before)
    assert_near_logits(logits, expected)
    assert not formats(ours.to("meta"))


def test_saving_keeps_the_model_whole(tmp_path):
    stock, ours = make_pair(tie_word_embeddings=True)
    expected = ours(tokens()).logits
    torch.save(ours, stored := io.BytesIO())
    assert stored.tell() < sum(each.numel() for each in stock.parameters()) * 1.5
    stored.seek(0)
    for other in (torch.load(stored, weights_only=False), copy.deepcopy(ours)):
        assert formats(other) == formats(ours)
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert isinstance(other.lm_head.weight, torch.nn.Parameter)
        assert torch.equal(other(tokens()).logits, expected)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(tokens()).logits, stock(tokens()).logits)


def test_restore_gives_floats_with_the_rounded_values():
    stock, ours = make_pair(tie_word_embeddings=True)
    infini.restore(ours)
    assert {type(each) for each in ours.parameters()} == {torch.nn.Parameter}
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_close(ours(tokens()).logits, stock(tokens()).logits)
    torch.save(ours, stored := io.BytesIO())
    assert b"infini" not in stored.getvalue()


def test_a_quantised_weight_refuses_to_change():
    stock, ours = make_pair()
    expected = ours(tokens()).logits
    for change in (
        lambda: ours.lm_head.weight.mul_(2),
        lambda: ours.lm_head.weight.data.zero_(),
        lambda: ours.lm_head.weight.__setitem__(0, 1.0),
        lambda: ours.lm_head.weight.data[3].zero_(),
        lambda: setattr(ours.lm_head.weight, "data", torch.zeros(ours.lm_head.weight.shape)),
        lambda: ours.lm_head.load_state_dict(stock.lm_head.state_dict()),
    ):
        with pytest.raises(RuntimeError, match=r"infini\.restore\(model\) first"):
            change()
    assert torch.equal(ours(tokens()).logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_code_sees_a_tensor_of_the_rounded_values(mode):
    stock, ours = make_pair("gpt2")
    for name in ("lm_head.weight", "transformer.h.0.mlp.c_fc.weight"):
        weights = ours.get_parameter(name), stock.get_parameter(name).float()
        with mode():
            x = torch.ones(2, weights[1].shape[1])
            assert_close(*(torch.nn.functional.linear(x, weight) for weight in weights))
            assert_close(*(weight.to(torch.float64).to("cpu").reshape(-1) for weight in weights))
            for use in (
                lambda w: w.T[3:, 1],
                lambda w: w.flatten(),
                lambda w: w.split(9)[1].double(),
            ):
                assert torch.equal(*map(use, weights))
            assert weights[0][2].tolist() == weights[1][2].tolist()
            assert (weights[0].detach().numpy() == weights[1].detach().numpy()).all()


def test_a_compiled_model_keeps_its_packed_products():
    _, ours = make_pair(num_hidden_layers=1)
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    logits = torch.compile(ours, fullgraph=True, backend=backend)(tokens()).logits
    assert targets.count(infini.ops.quantized_linear) == 8
    torch.testing.assert_close(logits, ours(tokens()).logits, rtol=0, atol=0.05)


def test_what_fits_no_block_stays_float_and_is_reported(caplog):
    model = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.Linear(64, 3))
    assert formats(infini.accelerate(model, quantize="q4_0")) == {"1.weight": "q4_0"}
    infini.accelerate(model[:1], quantize="q4_0")
    assert "no weight of this Sequential was quantised" in caplog.text


def test_a_refusal_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 3))
    with pytest.raises(ValueError, match=r"^accelerate: `quantize` needs None or one of .* 'q4'"):
        infini.accelerate(model, quantize="q4")
    model[1].weight[2, 5] = torch.nan
    with pytest.raises(ValueError, match=r"^accelerate: 1\.weight: .* got nan at \(2, 5\)"):
        infini.accelerate(model, quantize="q4_0")
    assert not formats(model)
    assert "forward" not in vars(model[0])
    infini.accelerate(infini.accelerate(model[0], quantize="q4_0"), quantize="q4_0")
    with pytest.raises(ValueError, match=r"needs float weights, got <q4_0 weight"):
        infini.accelerate(model[0], quantize="q8_0")


def test_code_that_wants_a_weights_memory_gets_its_values_or_an_error():
    layer = infini.accelerate(torch.nn.Linear(64, 48), quantize="q8_0")
    values = layer.state_dict()["weight"]
    assert layer.share_memory().weight.is_shared()
    for weight in (layer.weight, layer.weight[:], copy.deepcopy(layer).weight):
        assert torch.equal(torch.from_dlpack(weight), values)
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.to_dlpack(weight)
