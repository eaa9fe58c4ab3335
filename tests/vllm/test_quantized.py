"""Quantised weights stay packed, with the values that their checkpoints or `infini.LLM` give."""

import json

import pytest
import torch

import infini
from infini.loaders.files import ModelError
from tests.support import checkpoints
from tests.support.checkpoints import save_quantized
from tests.support.compressed import (
    ASYMMETRIC,
    CHANNEL,
    FLOAT,
    INT4,
    TENSOR,
    edit_tensors,
    group,
    save_compressed,
    save_float8,
)
from tests.support.models import WIDE, edit_json, formats, load, save_model
from tests.vllm.engines import engine, generate, random_prompts, runner_of, their_logprobs
from tests.vllm.servers import GRACE, serve

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
EXPERTS = {"architecture": "qwen3_moe", "moe_intermediate_size": 128, "num_experts_per_tok": 6}
"""Every token takes every expert, since rounding could change the choice of a few."""
ROUNDED = 0.08
"""Of log-probabilities, for activations that are rounded to 8 bits before each product."""


def assert_close(llm, model, tolerance=ROUNDED):
    """Returns the operators that ran. There are enough steps for some to be replayed."""
    prompts = random_prompts()
    with infini.profile() as profile:
        outputs = generate(llm, prompts, 6, logprobs=10)
    for prompt, output in zip(prompts, outputs, strict=True):
        rows = their_logprobs(model, [*prompt, *output.token_ids])[len(prompt) - 1 : -1]
        for ours, theirs in zip(output.logprobs, rows, strict=True):
            actual = [each.logprob for each in ours.values()]
            assert actual == pytest.approx(theirs[[*ours]].tolist(), abs=tolerance)
    return str(profile)


def layers_of(llm):
    """The packed layers of the first block and outside the blocks, by their last names."""
    modules = runner_of(llm).model.named_modules()
    return {
        name.rpartition(".")[2]: module
        for name, module in modules
        if hasattr(module, "packed") and ".1." not in name
    }


def formats_of(layer):
    return [part.format for part in layer.packed]


def assert_same_values(llm, model):
    """They may be rounded to float32, and no further."""
    ours, block = layers_of(llm), model.model.layers[0]
    for name, parent, roles in (
        ("qkv_proj", block.self_attn, ("q", "k", "v")),
        ("o_proj", block.self_attn, ("o",)),
        ("gate_up_proj", block.mlp, ("gate", "up")),
        ("down_proj", block.mlp, ("down",)),
    ):
        theirs = torch.cat([getattr(parent, f"{role}_proj").weight for role in roles])
        torch.testing.assert_close(ours[name].weight.double(), theirs, rtol=1e-7, atol=0)


def mixed_gptq(name):
    if name.endswith("up_proj"):
        return None
    return {"bits": 3} if "k_proj" in name else {"bits": 2} if "v_proj" in name else {}


CHECKPOINTS = {
    "gptq": (lambda folder: save_quantized(folder, GPTQ), ["int4_g32_float16"]),
    "gptq with act-order, several widths and a layer of floats": (
        lambda folder: save_quantized(
            folder,
            GPTQ
            | {"sym": False, "desc_act": True, "dynamic": {"k": {"bits": 3}, "v": {"bits": 2}}},
            mixed_gptq,
            "qwen3",
        ),
        [f"uint{bits}_g32_float16" for bits in (4, 3, 2)],
    ),
    "gptq v2 with whole rows and biases": (
        lambda folder: save_quantized(
            folder,
            GPTQ | {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
            architecture="qwen2",
        ),
        ["uint8_g128_float16"],
    ),
    "awq": (
        lambda folder: save_quantized(folder, AWQ, attention_bias=True, mlp_bias=True),
        ["uint4_g64_float16"],
    ),
    "w4a16": (
        lambda folder: save_compressed(folder, group(INT4 | ASYMMETRIC)),
        ["uint4_g32_float32"],
    ),
    "w8a8": (
        lambda folder: save_compressed(
            folder, group(CHANNEL, TENSOR | ASYMMETRIC), architecture="qwen3"
        ),
        ["int8_g128_float32"],
    ),
    "fp8 with a scale for each shard": (save_float8, ["fp8_g128"]),
    "fp8 in blocks": (
        lambda folder: save_float8(folder, [128, 128], "qwen3", hidden_size=256),
        ["fp8_g128"],
    ),
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[pytest.mark.short] * ("act-order" in x)) for x in CHECKPOINTS],
)
def test_a_checkpoint_keeps_its_codes(kind, tmp_path):
    save, due = CHECKPOINTS[kind]
    model = save(tmp_path)
    with engine(tmp_path) as llm:
        assert formats_of(layers_of(llm)["qkv_proj"]) == due
        assert_same_values(llm, model)
        assert due[0] in assert_close(llm, model, 1e-3 if "fp8" in kind else ROUNDED)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", ROUNDED), ("bfloat16", 2 * ROUNDED)])
def test_each_layer_has_its_own_scheme_and_so_do_the_tables(dtype, tolerance, tmp_path):
    floats = group(FLOAT | CHANNEL, FLOAT, ["re:.*v_proj"])
    tables = group(CHANNEL, targets=["lm_head", "Embedding"])
    model = save_compressed(tmp_path, group(INT4), floats, tables, ignore=["re:.*up_proj"])
    narrow = {"float16": "f16", "bfloat16": "bf16"}[dtype]
    with engine(tmp_path, dtype=dtype) as llm:
        layers = layers_of(llm)
        assert formats_of(layers["qkv_proj"]) == ["int4_g32_float32", "fp8_g128"]
        assert formats_of(layers["gate_up_proj"]) == ["int4_g32_float32", narrow]
        for table in ("embed_tokens", "lm_head"):
            assert layers[table].packed[0].format == "int8_g128_float32"
        assert_close(llm, model, tolerance)


def test_a_tied_head_shares_a_quantised_embedding(tmp_path):
    model = save_compressed(tmp_path, group(INT4), group(CHANNEL, targets=["Embedding"]))
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    model.lm_head.weight = model.model.embed_tokens.weight
    with engine(tmp_path) as llm:
        assert layers_of(llm)["lm_head"].packed is layers_of(llm)["embed_tokens"].packed
        assert_close(llm, model)


def test_the_cache_takes_the_scales_of_the_checkpoint(tmp_path):
    model = save_compressed(tmp_path, group(FLOAT | TENSOR, FLOAT | TENSOR))
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["kv_cache_scheme"] = FLOAT | TENSOR | {"num_bits": 8}
    edit_json(tmp_path / "config.json", quantization_config=config)
    scales = {
        f"model.layers.{number}.self_attn.{role}_scale": torch.tensor([scale])
        for number in range(2)
        for role, scale in (("k", 0.03125), ("v", 0.0625))
    }
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    with engine(tmp_path) as llm:
        attention = runner_of(llm).model.get_submodule("model.layers.0.self_attn.attn")
        assert (attention._k_scale, attention._v_scale) == (0.03125, 0.0625)
        assert attention.kv_cache.itemsize == 1
        assert_close(llm, model, 2 * ROUNDED)


def own_orders(name):
    """Expert 0 stays in floats."""
    return None if ".experts.0." in name else {"seed": len(name) + sum(name.encode())}


@pytest.mark.parametrize(
    ("save", "is_fused"),
    [
        (lambda folder: save_quantized(folder, AWQ, **EXPERTS), True),
        (lambda folder: save_float8(folder, [32, 128], **EXPERTS), True),
        (lambda x: save_quantized(x, GPTQ | {"desc_act": True}, own_orders, **EXPERTS), False),
    ],
    ids=["awq", "fp8", "act-order"],
)
def test_experts_keep_their_codes(save, is_fused, tmp_path):
    model = save(tmp_path)
    with engine(tmp_path) as llm:
        assert ("fused_moe" in assert_close(llm, model)) == is_fused
        held = runner_of(llm).model.get_submodule("model.layers.0.mlp.experts.routed_experts")
        if is_fused:
            assert held.w2_weight.form[0] in ("uint4_g64_float16", "fp8_g128")
            theirs = model.model.layers[0].mlp.experts.gate_up_proj.flatten(0, 1)
            torch.testing.assert_close(held.w13_weight.double(), theirs, rtol=1e-7, atol=0)
        else:
            assert not [*held.parameters()]


def test_two_processes_take_their_own_rows_and_columns(tmp_path):
    """The first block has act-order, which leaves each process a part of every group."""

    def settings_of(name):
        return {"desc_act": ".layers.0." in name}

    model = save_quantized(tmp_path, GPTQ | {"sym": False}, settings_of, **EXPERTS)
    flags = "--tensor-parallel-size=2", "--dtype=float32", "--kv-cache-memory-bytes=16M", GRACE
    with serve(tmp_path, *flags, "--max-num-batched-tokens=256", "--max-num-seqs=8") as server:
        choices = server.complete(prompts := random_prompts(), 6, logprobs=0).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        rows = their_logprobs(model, [*prompt, *choice.token_ids])[len(prompt) - 1 :]
        due = rows[range(6), choice.token_ids].tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(due, abs=ROUNDED)


@pytest.mark.parametrize(
    ("mixture", "architecture", "changes"),
    [
        pytest.param("q4_k", "llama", {"tie_word_embeddings": True}, marks=pytest.mark.short),
        ("q4_0", "qwen3", {}),
        ("q4_k", "phi3", {}),
        ("q8_0", "granitemoe", {"num_experts_per_tok": 6}),
    ],
)
def test_quantising_on_load_gives_what_our_own_engine_has(mixture, architecture, changes, tmp_path):
    save_model(tmp_path, architecture, **WIDE | changes)
    decoder, prompt = load(tmp_path, 40, quantize=mixture), random_prompts()[2]
    weights = decoder.weights
    with engine(tmp_path, quantization=mixture) as llm:
        model, tables = runner_of(llm).model, layers_of(llm)
        for number, block in enumerate(weights.layers):
            qkv = model.get_submodule(f"model.layers.{number}.self_attn.qkv_proj")
            assert formats_of(qkv) == formats(block.qkv)
        embedding, head = tables["embed_tokens"].packed[0], tables["lm_head"].packed[0]
        assert (embedding.format, head.format) == (weights.embedding.format, weights.head.format)
        assert (embedding is head) == (weights.embedding is weights.head)
        floats = [x for x in model.parameters() if x.ndim > 1 and not hasattr(x, "held")]
        assert not floats
        logprobs = generate(llm, [prompt], 1, logprobs=20)[0].logprobs[0]
    due = torch.as_tensor(decoder.feed(prompt)).flatten().log_softmax(0)[[*logprobs]]
    assert [x.logprob for x in logprobs.values()] == pytest.approx(due.tolist(), abs=ROUNDED / 2)


@pytest.mark.parametrize(("name", "changes"), [("fp8", EXPERTS), ("fp8_per_channel", {})])
def test_fp8_on_load(name, changes, tmp_path):
    model = save_model(tmp_path, **checkpoints.SIZES | changes)
    for part, matrix in model.model.layers.named_parameters():
        if "proj" in part:  # The gate and the up rows of an expert share a scale.
            largest = matrix.data.float().abs().amax(-1 if "channel" in name else (-2, -1), True)
            codes = (matrix.data.float() / (largest / 448)).to(torch.float8_e4m3fn)
            matrix.data = codes.double() * (largest / 448)
    with engine(tmp_path, quantization=name) as llm:
        assert formats_of(layers_of(llm)["qkv_proj"]) == ["fp8_g128"]
        assert_close(llm, model, 1e-3)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"quant_method": "modelopt"}, {}, "'quant_method' needs one of gptq, .*got 'modelopt'"),
        (GPTQ | {"bits": 5}, {}, "'bits' needs one of 2, 3, 4, 8, got 5"),
        (AWQ | {"version": "gemv"}, {}, "'version' needs one of gemm, got 'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, {}, "nvfp4"),
        (GPTQ, {"quantization": "q4_0"}, "already quantised, with gptq"),
        (None, {"quantization": "mxfp4"}, "needs one of q8_0, .*got 'mxfp4'"),
    ],
)
def test_a_scheme_that_we_lack_is_refused(config, settings, message, tmp_path):
    save_model(tmp_path, "qwen3")
    if config:
        edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises((ValueError, ModelError), match=message), engine(tmp_path, **settings):
        pass


def test_a_shard_that_is_missing_is_refused(tmp_path):
    save_quantized(tmp_path, AWQ, architecture="qwen3")
    names = (f"model.layers.1.self_attn.k_proj.{x}" for x in ("qweight", "qzeros", "scales"))
    checkpoints.edit_tensors(tmp_path, dict.fromkeys(names))
    with pytest.raises(ModelError, match="qkv_proj has no weights for its row"), engine(tmp_path):
        pass
