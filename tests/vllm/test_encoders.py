"""Models that embed text, score it, or take sound or images, against transformers."""

import numpy as np
import pytest
import torch
import transformers
import vllm
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import infini
from tests.support.models import QWEN_3_5, SIZES, USUAL, draw_parameters
from tests.vllm.architectures import operators_of
from tests.vllm.engines import engine, random_prompts, reference

pytestmark = pytest.mark.usefixtures("quick_starts")

_TEXTS = ["A cat sat on the mat.", "Hello", "Kernels are compiled when they are first used. " * 9]
_GREEDY = vllm.SamplingParams(temperature=0, max_tokens=10, ignore_eos=True, logprobs=0)


def _save(folder, kind, config):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name.lower() else 0, 0.2)
    if isinstance(config, transformers.Qwen3_5Config):  # Its decays have ranges of their own.
        draw_parameters(model.model.language_model, 0.2)
    model.save_pretrained(folder)
    return model


def _assert_continues(output, logits):
    """`logits` are transformers', and end with those that choose the output's last token."""
    tokens, rows = output.token_ids, logits[0, -len(output.token_ids) :].double().log_softmax(-1)
    assert list(tokens) == rows.argmax(-1).tolist()
    ours = [row[token].logprob for token, row in zip(tokens, output.logprobs, strict=True)]
    assert ours == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


@pytest.mark.short
def test_minilm_has_the_embeddings_of_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with engine(name) as llm, infini.profile() as profile:
        results = llm.embed(_TEXTS)
    model = reference(name, transformers.AutoModel)
    for result in results:
        states = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].detach()
        expected = torch.nn.functional.normalize(states.mean(0), dim=0)
        np.testing.assert_allclose(result.outputs.embedding, expected, atol=1e-5)
    ours = {"quantized_linear", "layer_norm", "gelu", "flash_attn_varlen_func"}
    assert ours <= operators_of(profile)


def test_a_cross_encoder_has_the_scores_of_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with engine(name) as llm:
        scores = [result.outputs.score for result in llm.score("Where is the cat?", _TEXTS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = tokenizer(["Where is the cat?"] * 3, _TEXTS, padding=True, return_tensors="pt")
    model = reference(name, transformers.AutoModelForSequenceClassification)
    assert scores == pytest.approx(model(**pairs).logits[:, 0].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("roberta", {}), ("modernbert", {"local_attention": 8, "pad_token_id": 0})],
)
def test_an_encoder_has_the_states_of_transformers(tmp_path, architecture, settings):
    sizes = SIZES | {"num_key_value_heads": 4} | settings
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = _save(tmp_path, transformers.AutoModel, config)
    _tokenizer().save_pretrained(tmp_path)
    prompts = [[token + 2 for token in prompt] for prompt in random_prompts()]  # None is padding.
    pooling = {"pooler_config": vllm.config.PoolerConfig(task="token_embed")}
    with engine(tmp_path, runner="pooling", **pooling) as llm:
        results = llm.encode([{"prompt_token_ids": x} for x in prompts], pooling_task="token_embed")
    for prompt, result in zip(prompts, results, strict=True):
        states = model(torch.tensor([prompt])).last_hidden_state[0]
        expected = torch.nn.functional.normalize(states, dim=-1)
        np.testing.assert_allclose(result.outputs.data, expected, atol=1e-5)


def test_an_encoder_keeps_its_sinks(tmp_path):
    sizes = SIZES | {"head_dim": 12, "sliding_window": 7, "num_local_experts": 6, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("openai_privacy_filter", **sizes)
    config._experts_implementation = "eager"
    model = _save(tmp_path, transformers.AutoModelForTokenClassification, config)
    _tokenizer().save_pretrained(tmp_path)
    inputs = [{"prompt_token_ids": prompt} for prompt in random_prompts()]
    with engine(tmp_path) as llm:
        results = llm.encode(inputs, pooling_task="token_classify")
    for result in results:
        expected = model(torch.tensor([result.prompt_token_ids])).logits[0].softmax(-1)
        np.testing.assert_allclose(result.outputs.data, expected, atol=1e-4)


def test_whisper_attends_to_each_request_s_own_sound():
    name, rate = "openai/whisper-tiny", 16000
    times = np.arange(rate, dtype=np.float32) / rate
    sounds = [np.sin(2000 * times**2), np.random.default_rng(0).normal(0, 0.1, rate).astype("f")]
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    inputs = [{"prompt": prompt, "multi_modal_data": {"audio": (x, rate)}} for x in sounds]
    sizes = {"max_num_batched_tokens": 4096, "max_num_seqs": 2, "kv_cache_memory_bytes": 128 << 20}
    with engine(name, **sizes) as llm:
        results = llm.generate(inputs, _GREEDY)
    model = reference(name, transformers.WhisperForConditionalGeneration).requires_grad_(False)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    for sound, result in zip(sounds, results, strict=True):
        tokens = torch.tensor([result.prompt_token_ids + list(result.outputs[0].token_ids[:-1])])
        features = extract(sound, sampling_rate=rate, return_tensors="pt")
        _assert_continues(result.outputs[0], model(**features, decoder_input_ids=tokens).logits)


def _tokenizer(**special):
    """A token for each byte, and then the special ones in order."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>", *special.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", extra_special_tokens=special
    )


_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_IDS = {
    "image_token_id": 258,
    "video_token_id": 259,
    "vision_start_token_id": 260,
    "vision_end_token_id": 261,
}


def _qwen_processor(kind, videos, **patches):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    special = {f"{kind}_token": f"<|{name}|>" for kind, name in names.items()}
    tokenizer = _tokenizer(**special, vision_end_token="<|vision_end|>")
    pixels = {"size": {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}, **patches}
    return kind(transformers.Qwen2VLImageProcessor(**pixels), tokenizer, videos(**pixels))


def _qwen2_vl():
    processor = _qwen_processor(transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"vocab_size": 264, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 48, "num_heads": 2},
        **_QWEN_IDS,
    )
    return processor, config, _QWEN_MARK


def _qwen3_5():
    kinds = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    rope |= {"mrope_section": [2, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=SIZES | USUAL[QWEN_3_5] | {"vocab_size": 264, "rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 48, "patch_size": 14},
        **_QWEN_IDS,
    )
    return _qwen_processor(*kinds, patch_size=14), config, _QWEN_MARK


def _gemma3():
    tokenizer = _tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    window = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | window | {"vocab_size": 265, "head_dim": 12},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 56, "patch_size": 14},
        mm_tokens_per_image=16,
        image_token_index=258,
        boi_token_index=259,
        eoi_token_index=260,
    )
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    return processor, config, "<start_of_image>"


@pytest.mark.parametrize("make", [_qwen2_vl, _qwen3_5, _gemma3])
def test_a_model_that_sees_has_the_tokens_of_transformers(tmp_path, make):
    """Qwen's positions have three axes, and the tokens of Gemma 3's images see each other. A
    step would end inside the second image, and the last request's cached prefix ends in one."""
    processor, config, mark = make()
    model = _save(tmp_path, transformers.AutoModelForImageTextToText, config)
    processor.save_pretrained(tmp_path)
    # vLLM knows Gemma 3's weights by the names that its published checkpoints have.
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(
        {x.replace("tower.", "tower.vision_model."): weights[x].clone() for x in weights}, path
    )
    noise = np.random.default_rng(0).integers(256, size=(2, 84, 112, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels) for pixels in noise]
    requests = [
        (f"Both {mark} and then {mark} show", images),
        (f"A picture of a cat: {mark}", images[:1]),
        (f"A picture of a cat: {mark} or", images[:1]),
    ]
    inputs = [{"prompt": text, "multi_modal_data": {"image": shown}} for text, shown in requests]
    limits = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "max_num_batched_tokens": 44}
    with engine(tmp_path, block_size=16, **limits) as llm, infini.profile() as profile:
        results = llm.generate(inputs[:2], _GREEDY) + llm.generate(inputs[2:], _GREEDY)
    assert results[-1].num_cached_tokens == 32
    assert "rotary_embedding" in operators_of(profile)
    for (text, shown), result in zip(requests, results, strict=True):
        given = dict(processor(text=text, images=shown, return_tensors="pt"))
        assert given["input_ids"][0].tolist() == result.prompt_token_ids
        added = torch.tensor([result.outputs[0].token_ids[:-1]])
        given["input_ids"] = torch.cat([given["input_ids"], added], 1)
        del given["attention_mask"]
        for name in {"token_type_ids", "mm_token_type_ids"} & {*given}:
            given[name] = torch.cat([given[name], torch.zeros_like(added)], 1)
        _assert_continues(result.outputs[0], model(**given).logits)
