"""A folder's ids, special tokens and chats, against transformers."""

import contextlib
import json
from random import Random

import pytest
from tokenizers import AddedToken, pre_tokenizers
from transformers import AutoTokenizer

from infini.loaders import template
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.text import Text
from tests.support.text import UNTRAINED, WORDS, chat, sentence, streamed, tiny_tokenizer

FAMILIES = [
    *(("llama", kind, "Llama") for kind in ("llama", "mistral", "gpt2")),
    *(("llama", "gpt2", "GPT2"), ("granite", "gpt2", "GPT2"), ("granitemoe", "gpt2", "GPT2")),
    *(("mistral", "llama", "Llama"), ("mixtral", "mistral", "Llama"), ("phi3", "llama", "Llama")),
    *((model, "qwen2", "Qwen2") for model in ("qwen2", "qwen3", "qwen3_moe")),
    *(("qwen2", "qwen2", "Llama"), ("gemma3_text", "gemma", "Gemma")),
    *(("qwen3_5", "qwen2", "Qwen2"), ("granitemoehybrid", "gpt2", "GPT2")),
]
"""A model type, the layout of its tokenizer.json, and the class that its settings name."""
TOKENS = ["<s>", "</s>", "<a>", "<b>", "<c>", "<d>", "<e>"]
DEFAULTS = ["<unk>", "<|endoftext|>", "<bos>", "<eos>", "<pad>", "<mask>"]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "pad", "mask", "image", "eot")]
TEMPLATE = (
    "".join(f"{{{{ {name} }}}}|" for name in NAMES)
    + "{% for m in messages %}{{ m.role }}<a> {{ m.content }}{{ eos_token }}\n{% endfor %}"
    + "{% if add_generation_prompt %}<b>{% endif %}"
)


def save(folder, tokenizer, **files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


def load(folder):
    return Text(ModelFiles(str(folder)))


def draw_folder(chance, folder, model_type, kind, class_name):
    def some(values, share=0.4):
        return {key: value for key, value in values.items() if chance.random() < share}

    def flags():
        return {flag: chance.random() < 0.3 for flag in FLAGS}

    def token(**marks):
        content = chance.choice(TOKENS)
        return chance.choice([content, {"content": content, **flags(), **marks}])

    def unnamed():
        return chance.sample(TOKENS, chance.randint(0, 2))

    tokenizer = tiny_tokenizer(kind)
    tokenizer.add_tokens([AddedToken(each, **flags()) for each in ("<a>", "<b>")])
    size = tokenizer.get_vocab_size()
    if chance.random() < 0.2:
        tokenizer.enable_padding(pad_token="<a>", pad_id=size - 2)
        tokenizer.enable_truncation(3)
    decoder = {
        id: {"content": each.content, **{flag: getattr(each, flag) for flag in FLAGS}}
        for id, each in tokenizer.get_added_tokens_decoder().items()
    }
    decoder[size - 1] |= some({flag: chance.random() < 0.5 for flag in FLAGS[:3]})
    decoder |= some({size: {"content": "<c>", **flags()}})
    switches = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token")
    switches += ("clean_up_tokenization_spaces", "split_special_tokens")
    classes = [f"{class_name}Tokenizer", f"{class_name}TokenizerFast"] * 2
    settings = {
        **some({"tokenizer_class": chance.choice([*classes, "PreTrainedTokenizerFast"])}, 0.85),
        **some({key: chance.random() < 0.5 for key in switches}),
        **some({name: token(__type="AddedToken") for name in NAMES[:-1]}),
        **some({"bos_token": None, "pad_token": None}, 0.1),
        **some({"added_tokens_decoder": decoder, "additional_special_tokens": unnamed()}),
        **some({"extra_special_tokens": chance.choice([{}, [], {"eot_token": "<d>"}, ["<e>"]])}),
        "chat_template": TEMPLATE,
    }
    special = {name: token() for name in NAMES[:5]} | {"additional_special_tokens": unnamed()}
    older = {"special_tokens_map": some(special, 0.6), "added_tokens": {"<c>": size}}
    config = {"model_type": model_type}
    return save(folder, tokenizer, config=config, tokenizer_config=settings, **some(older, 0.6))


@pytest.mark.parametrize("family", FAMILIES, ids="-".join)
def test_drawn_folders_agree_with_transformers(family, tmp_path):
    for seed in range(12):
        chance = Random(f"{family}{seed}")
        folder = draw_folder(chance, tmp_path / str(seed), *family)
        text, reference = load(folder), AutoTokenizer.from_pretrained(folder)
        assert text.end_tokens == {reference.eos_token_id} - {None}, folder
        assert text._named == reference.special_tokens_map, folder
        prompts = [sentence(chance, WORDS + UNTRAINED + TOKENS + DEFAULTS) for _ in range(30)]
        for prompt in prompts:
            ids = reference.encode(prompt)
            assert text.encode(prompt) == ids, (folder, prompt)
            decoded = reference.decode(ids, skip_special_tokens=True)
            assert streamed(text, [], ids) == decoded, (folder, prompt)
        if seed == 0:  # Each rendering takes a process.
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            expected = reference.apply_chat_template(chats, add_generation_prompt=True)
            assert text.encode_chats(chats) == expected["input_ids"]


@pytest.mark.parametrize("class_name", ["LlamaTokenizer", "CodeLlamaTokenizer"])
@pytest.mark.parametrize("legacy", [False, True])
def test_only_a_legacy_llama_puts_a_space_after_a_special_token(legacy, class_name, tmp_path):
    settings = {"tokenizer_class": class_name, "legacy": legacy}
    save(tmp_path, tokenizer := tiny_tokenizer("llama"), tokenizer_config=settings)
    ids = load(tmp_path).encode("go</s>yes")
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode("go</s>yes")
    assert tokenizer.decode(ids) == ("go yes" if legacy and "Code" not in class_name else "goyes")


@pytest.mark.parametrize(("kind", "class_name"), [("gpt2", "GPT2"), ("mistral", "Llama")])
def test_the_splitting_rule_of_the_file_outranks_its_class(kind, class_name, tmp_path):
    tokenizer = tiny_tokenizer(kind)
    joined = tokenizer.encode("go12").ids
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    save(tmp_path, tokenizer, tokenizer_config={"tokenizer_class": f"{class_name}Tokenizer"})
    assert load(tmp_path).encode("go12") == tokenizer.encode("go12").ids != joined


@pytest.mark.parametrize("model_type", ["mistral", "llama"])
def test_mistral_can_ask_for_its_pattern_to_be_mended(model_type, tmp_path):
    document = json.loads(tiny_tokenizer("qwen2").to_str())
    vocabulary, document["added_tokens"] = document["model"]["vocab"], []
    vocabulary |= {f"<{id}>": id for id in range(len(vocabulary), 100_001)}
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "fix_mistral_regex": True}
    tokenizer = tiny_tokenizer("qwen2").from_str(json.dumps(document))
    save(tmp_path, tokenizer, config=config, tokenizer_config=settings)
    prompt = "".join(sentence(Random(seed)) for seed in range(200))
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(prompt)
    assert (expected != tokenizer.encode(prompt).ids) == (model_type == "mistral")
    assert load(tmp_path).encode(prompt) == expected


def with_template(folder, source, **files):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": source}
    save(folder, tiny_tokenizer("gpt2"), tokenizer_config=settings)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode())
    return load(folder)


FEATURES = """{% set x = 1 %}
  {% generation %}{% set x = 2 %}{{ messages | tojson(indent=1) }}{% endgeneration %}{{ x }}
{{ messages | tojson(true, none, (',', ':'), true) }}{{ tools is none }}{{ documents is none }}
{% for m in messages %}{% if m.tool_calls is defined %}{% break %}{% endif %}{{ m.role }}
{% endfor %}{{ strftime_now(format='%%') }}{{ dict(a=1) }}{{ undefined_name }}
"""


@pytest.mark.parametrize(
    ("source", "files"),
    [
        (FEATURES, {}),
        ([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}], {}),
        ({"tool_use": "b", "default": "a"}, {"chat_template.json": '{"chat_template": "c"}'}),
        ("a", {"chat_template.jinja": "b\r\nc\r\n", "additional_chat_templates/rag.jinja": "d"}),
        ("a", {"chat_template.jinja": "b", "additional_chat_templates/default.jinja": "c"}),
    ],
    ids=["features", "list", "object", "file", "subfolder"],
)
def test_a_template_renders_as_in_transformers(source, files, tmp_path):
    messages = [
        {"role": "user", "content": "<caf\xe9>\u2028{{ 1 }}", "tool_calls": None},
        {"role": "assistant", "content": [{"type": "text", "text": "a"}], "reasoning": "b"},
    ]
    text = with_template(tmp_path, source, **files)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)["input_ids"]
    assert text.encode_chats([messages]) == [expected]


def test_the_limits_of_a_template_hold_for_each_conversation(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "CPU_SECONDS", 0.2)
    source = "{% for i in range(messages[0].n) %}{% for j in range(9999) %}{% endfor %}{% endfor %}"
    text = with_template(tmp_path, source + "{{ ('a' * messages[0].n * 2**19)[0] }}")
    with pytest.raises(ModelError, match=r"\(it ran for more than 0.2 s\) on conversation 1100;"):
        text.encode_chats([[{"n": 1}]] * 1100 + [[{"n": 99999}], [{"n": 1}]])


@pytest.mark.parametrize(
    ("conversation", "error", "message"),
    [
        ("Hi", TypeError, "conversation 1 needs to be a list of messages, got str"),
        ([], ValueError, "conversation 1 needs to be a list of messages, got an empty one"),
        (["Hi"], TypeError, "conversation 1 needs to be a list of dicts, got a list with str"),
        ([{"content": b"Hi"}], TypeError, "conversation 1 needs to be made of what JSON .*bytes"),
        ([{"content": 1}], ModelError, r"template failed \(.*\) on conversation 1; a raw prompt"),
    ],
)
def test_a_bad_conversation_is_named(conversation, error, message, tmp_path):
    text = with_template(tmp_path, "{{ messages[0].content + '!' }}")
    with pytest.raises(error, match=message):
        text.encode_chats([[{"content": "Hi"}], conversation])


def test_a_byte_that_python_could_not_decode_is_replaced(tmp_path):
    text = with_template(tmp_path, "{{ messages[0].content }}")
    assert chat(text, "a\udcff") == text.encode("a\udcff") == text.encode("a\ufffd")


@pytest.mark.parametrize(
    ("name", "document", "message"),
    [
        ("tokenizer_config", {}, "the model has no chat template"),
        ("tokenizer_config", {"eos_token": 2}, "'eos_token' needs a token: .*, got 2"),
        ("tokenizer_config", {"legacy": "no"}, "'legacy' needs true or false, got 'no'"),
        ("tokenizer_config", {"added_tokens_decoder": {"x": "a"}}, ".*'x' needs to be a token's"),
        ("tokenizer_config", {"fast_tokenizer_files": ["a"]}, "'fast_tokenizer_files' needs to be"),
        ("tokenizer_config", {"sanitize_control_tokens": True}, "'sanitize_control_tokens' needs"),
        ("special_tokens_map", {"additional_special_tokens": "a"}, ".* needs a list of tokens"),
        ("special_tokens_map", {"bos_token": {"content": "a", "lstrip": 1}}, "'bos_token' needs"),
        ("added_tokens", {"<a>": "7"}, "'<a>' needs a whole number"),
    ],
)
def test_a_refusal_names_the_file_and_the_key(name, document, message, tmp_path):
    config = {"tokenizer_class": "LlamaTokenizer"}
    save(tmp_path, tiny_tokenizer("llama"), config=config, **{name: document})
    with pytest.raises(ModelError, match=f"{name}.json: {message}"):
        chat(load(tmp_path), "Hi")


def test_any_value_in_any_place_loads_or_is_refused(tmp_path):
    values = [None, True, -1, 2.5, 10**30, "", "\ud800", "\0", [], [[]], {}, {"content": None}]
    for seed in range(150):
        chance = Random(seed)
        folder = draw_folder(chance, tmp_path / str(seed), *chance.choice(FAMILIES))
        path = chance.choice(sorted({*folder.iterdir()} - {folder / "tokenizer.json"}))
        place = document = json.loads(path.read_text()) or {"a": 1}
        while isinstance(inner := place[key := chance.choice(list(place))], dict) and inner:
            if chance.random() < 0.3:
                break
            place = inner
        place[key] = chance.choice(values)
        path.write_text(json.dumps(document))
        with contextlib.suppress(ModelError):
            text = load(folder)
            assert all(type(id) is int for id in [*text.encode("go <a>"), *text.end_tokens])
