import itertools
import json
from random import Random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5 import tokenization_qwen3_5

from infini.cli.options import DEFAULT_MODEL
from infini.loaders import gguf_bpe
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile
from infini.loaders.gguf_tokenizer import end_tokens
from infini.loaders.text import Text
from tests.support.gguf_files import tokenizer_metadata, write_gguf
from tests.support.processes import run_python
from tests.support.text import chat, streamed

PIECES = [
    *" \n\t\r\0/.,-'0179aAbZ\xe9\xa0\xb2\u0301\u01c5\u0663\u2581\u4e2d\U0001f999",
    *("  ", "    ", "\r\n", ".\n/", "'s", "'LL", "the", "The", "HTTP", "e\u0301", "12345"),
    *("<s>", "</s>", "<s", "<tool>", "<|im_start|>", "<|im_end|>", "[PAD999]"),
]
CHANCE = Random(0)
TEXTS = ["".join(CHANCE.choices(PIECES, k=CHANCE.randint(1, 12))) for _ in range(1000)]

# These are as in each model's tokenizer.json.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = (
    CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    TEKKEN.replace(r"\p{M}]+|", rf"\p{{M}}]+{CONTRACTION}?|")
    .replace(r"\p{M}]*|", rf"\p{{M}}]*{CONTRACTION}?|")
    .replace(r"|\p{N}|", r"|\p{N}{1,3}|")
)


@pytest.fixture
def write(tmp_path):
    def write(metadata, architecture="llama", **changes):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        metadata = {key: value for key, value in metadata.items() if value is not None}
        return GgufFile(*write_gguf(tmp_path / "m.gguf", metadata, architecture=architecture))

    return write


def byte_level(use_regex):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)


@pytest.fixture(scope="module")
def trained():
    """Its merges cross every boundary, so any difference in splitting shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level(False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    document = json.loads(tokenizer.to_str())
    document["model"]["merges"].pop(document["model"]["merges"].index(["T", "he"]))
    tokenizer = Tokenizer.from_str(json.dumps(document))  # Only `ignore_merges` now gives "The".
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    return tokenizer


@pytest.fixture
def metadata(trained):
    ids = {"bos_token_id": trained.token_to_id("<s>"), "eos_token_id": trained.token_to_id("</s>")}
    return tokenizer_metadata(trained, size=1000, **ids)


def test_a_real_tokenizer_and_template_give_the_ids_of_the_folder(write):
    files = ModelFiles(DEFAULT_MODEL)
    template = files.read_json("tokenizer_config.json")["chat_template"]
    reference = Tokenizer.from_str(files.read_text("tokenizer.json"))
    text, folder = (
        Text(write(tokenizer_metadata(reference, "smollm", template=template))),
        Text(files),
    )
    assert chat(text, "Hi  1") == chat(folder, "Hi  1")
    for sample in TEXTS:
        assert text.encode(sample) == (ids := reference.encode(sample).ids)
        assert streamed(text, [], ids) == streamed(folder, [], ids)


@pytest.mark.parametrize(
    ("pre", "architecture", "pattern", "traits"),
    [
        ("gpt-2", "llama", None, ""),
        ("refact", "granitemoe", None, ""),
        ("refact", "llama", None, "digits"),
        ("smollm", "granite", None, "digits"),
        ("starcoder", "llama", None, "digits"),
        ("llama-bpe", "llama", LLAMA3, "ignore_merges bos"),
        ("dbrx", "phi3", LLAMA3, ""),
        ("qwen2", "qwen3", LLAMA3.replace("{1,3}", ""), "nfc"),
        ("deepseek-r1-qwen", "qwen2", LLAMA3.replace("{1,3}", ""), "nfc"),
        ("qwen35", "qwen35", tokenization_qwen3_5.PRETOKENIZE_REGEX, "nfc"),
        ("tekken", "llama", TEKKEN, "ignore_merges bos"),
        ("gpt-4o", "phi3", GPT4O, ""),
    ],
    ids=lambda value: str(value)[:16],
)
def test_each_splitting(pre, architecture, pattern, traits, trained, metadata, write):
    reference = Tokenizer.from_str(trained.to_str())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if "digits" in traits else []
    reference.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level(not pattern)])
    reference.model.ignore_merges = "ignore_merges" in traits
    reference.normalizer = normalizers.NFC() if "nfc" in traits else None
    text = Text(write(metadata, architecture, pre=pre))
    for sample in TEXTS:
        expected = reference.encode("<s>" * ("bos" in traits) + sample).ids
        assert text.encode(sample) == expected


def test_special_tokens_and_padding_are_not_printed(metadata, write):
    text = Text(write(metadata))
    ids = text.encode("<s>\N{LLAMA}<tool>[PAD999]</s>")
    assert streamed(text, [], [999, *ids]) == "\N{LLAMA}<tool>[PAD999]"


def test_the_keys_outrank_the_defaults(trained, metadata, write):
    keys = {"add_bos_token": False, "add_eos_token": True, "normalizer.nfc": True}
    ids = Text(write(metadata, pre="llama-bpe", **keys)).encode("e\u0301")
    assert ids == trained.encode("\xe9</s>").ids


def test_a_template_names_special_tokens_and_gets_no_second_bos(trained, metadata, write):
    plain = Text(write(metadata, add_bos_token=True))
    assert not plain.has_chat_template
    assert plain.encode("a") == trained.encode("<s>a").ids
    metadata["tokenizer.chat_template"] = "{{ bos_token + messages[0].content + eos_token }}"
    text = Text(write(metadata, add_bos_token=True))
    assert chat(text, "a") == trained.encode("<s>a</s>").ids


@pytest.mark.parametrize(("template", "message"), [(7, "needs text"), ("{{", "the chat template")])
def test_a_bad_template_spoils_only_chat(template, message, metadata, write):
    text = Text(write(metadata | {"tokenizer.chat_template": template}))
    assert text.encode("a")
    with pytest.raises(ModelError, match=f"m.gguf: tokenizer.chat_template: {message}.*raw prompt"):
        chat(text, "a")


def test_end_tokens_are_stated_or_known_by_name(trained, metadata, write):
    file = write(metadata, eot_token_id=5, eom_token_id=2**32 - 1)
    assert end_tokens(file) == {5, *trained.encode("</s><|im_end|>").ids}
    assert end_tokens(write({})) == set()
    assert end_tokens(write({}, eos_token_id=2)) == {2}


def test_end_tokens_need_no_tokenizers_package():
    run_python("import sys; sys.modules['tokenizers'] = None; import infini.loaders.gguf_tokenizer")


def sentencepiece(pieces, scores, user_defined=()):
    groups = {
        2: ["<unk>"],
        3: ["<s>", "</s>"],
        6: [f"<0x{byte:02X}>" for byte in range(256)],
        4: user_defined,
        1: pieces,
    }
    types = np.array([kind for kind, tokens in groups.items() for _ in tokens], np.int32)
    keys = {
        "model": "llama",
        "tokens": [token for tokens in groups.values() for token in tokens],
        "token_type": types,
        "scores": np.array([-1000] * (len(types) - len(pieces)) + list(scores), np.float32),
        "bos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokens_of(file, sample):
    ids = Text(file).encode(sample)
    return "|".join(file.metadata["tokenizer.ggml.tokens"][id] for id in ids)


def words(alphabet, longest):
    sizes = range(1, longest + 1)
    return ["".join(word) for size in sizes for word in itertools.product(alphabet, repeat=size)]


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_merges_the_best_pair_first(has_scores, write):
    chance = Random(0)
    pieces = [word for word in words("ab\u2581", 4) if len(word) < 3 or chance.random() < 0.4]
    chance.shuffle(pieces)
    ranks = chance.sample(range(len(pieces)), len(pieces)) if has_scores else range(len(pieces))
    file = write(sentencepiece(pieces, [-rank if has_scores else -1000 for rank in ranks]))
    text, ranks = Text(file), dict(zip(pieces, ranks, strict=True))
    for sample in words("ab ", 6):
        parts = list(f" {sample}".replace(" ", "\u2581"))
        while pairs := [
            (ranks[a + b], at)
            for at, (a, b) in enumerate(itertools.pairwise(parts))
            if a + b in ranks
        ]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids = text.encode(sample)
        assert [file.metadata["tokenizer.ggml.tokens"][id] for id in ids] == ["<s>", *parts]
        assert streamed(text, [], ids) == sample


@pytest.mark.parametrize(
    ("architecture", "keys", "sample", "expected"),
    [
        ("llama", {}, "a\xe9", "<s>|_a|<0xC3>|<0xA9>"),
        ("llama", {"add_bos_token": False}, "a</s> a", "_a|</s>|  |a"),
        ("phi3", {}, "a</s>\n a<s>\n", "<s>|_a|</s>|_a|<s>|_|<0x0A>"),
        ("gemma3", {"add_space_prefix": False}, "a a     a<b>", "<s>|a|_a|   |  |a|<b>"),
        ("gemma3", {"add_space_prefix": False}, "\u2581 a", "<s>|  |a"),
    ],
)
def test_sentencepiece_spaces_and_bytes(architecture, keys, sample, expected, write):
    metadata = sentencepiece(["\u2581a", "a", "\u2581"], [0, -1, -2], ["  ", "   ", "<b>"])
    assert tokens_of(write(metadata, architecture, **keys), sample) == expected.replace(
        "_", "\u2581"
    )


def test_sentencepiece_output_keeps_its_spaces_and_whole_characters(write):
    text = Text(write(sentencepiece(["\u2581a", "a", "\u2581"], [0, -1, -2], ["  "])))
    prompt, ids = (text.encode(sample) for sample in ("a", "a  \N{LLAMA}"))
    assert streamed(text, prompt, ids[1:]) == " a  \N{LLAMA}"


def test_the_padding_of_an_older_phi3_is_neither_read_nor_printed(write):
    metadata = sentencepiece(["\u2581", "[PAD260]"], [0, -1])
    metadata["tokenizer.ggml.token_type"][[0, 260]] = 3, 2
    text = Text(write(metadata, "phi3", unknown_token_id=0))
    assert text.encode("[PAD260]") == [1, 259, *(3 + byte for byte in b"[PAD260]")]
    assert streamed(text, [], [260, 3 + ord("a")]) == "a"


def test_gemma_ends_at_the_end_of_a_turn_or_of_the_text(write):
    metadata = sentencepiece(["a"], [0], ["<eos>", "<end_of_turn>"])
    assert Text(write(metadata, "gemma3", eos_token_id=260)).end_tokens == {259, 260}


def vocabulary(tokens, kind=1):
    types = np.full(len(tokens), kind, np.int32)
    return {"tokens": tokens, "token_type": types, "scores": types, "merges": None}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": None}, "model: is missing"),
        ({"model": "bert"}, "model: needs one of gpt2, llama, got 'bert'"),
        ({"pre": None}, "pre: is missing"),
        ({"pre": "falcon"}, "pre: needs one of dbrx, .*, got 'falcon'"),
        ({"tokens": None}, "tokens: is missing"),
        ({"tokens": np.arange(3)}, "tokens: needs an array of texts"),
        ({"token_type": ["a"]}, "token_type: needs an array of numbers"),
        ({"token_type": np.arange(3)}, "token_type: has 3 items for 1000 tokens"),
        ({"merges": ["a" * 200 + " b"]}, "merges: 'a{100}' needs to join two tokens into a third"),
        ({"merges": ["Z <s>"]}, "merges: 'Z <s>' needs to join"),
        ({"add_bos_token": "yes"}, "add_bos_token: needs a boolean"),
        ({"add_bos_token": True, "bos_token_id": 1000}, "bos_token_id: is 1000, but there are"),
        ({"model": "llama"}, "scores: is missing"),
        (vocabulary(["a" * 1025]), "tokens: a token has 1,025 characters, over the limit of 1,024"),
        (vocabulary(["a" * 1024] * 4097), "tokens: all tokens together have 4,195,328"),
        (vocabulary([f"{n:1024}" for n in range(257)], 3), "tokens: the added tokens have 263,168"),
        (vocabulary(["a" * 129]) | {"model": "llama"}, "tokens: a token has 129 characters"),
        (vocabulary(words("ab", 5)) | {"model": "llama"}, "tokens: .* the limit of 100 merges"),
    ],
)
def test_a_bad_tokenizer_gets_one_line(keys, message, metadata, write, monkeypatch, capfd):
    monkeypatch.setattr(gguf_bpe, "MAX_MERGES", 100)
    with pytest.raises(ModelError, match=f"m.gguf: tokenizer.ggml.{message}"):
        Text(write(metadata, **keys))
    assert not capfd.readouterr().err
