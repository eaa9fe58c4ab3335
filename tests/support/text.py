"""Tiny tokenizers of each kind, and short ways to ask a `Text` for chats and streamed text."""

import functools
import json
from random import Random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
WORDS = ["go", "yes", "on", "The", "'s", "12", ".", " ", " ", "  ", "\n", "\xe9", "e\u0301"]
UNTRAINED = ["\uac00", "\N{LLAMA}", "\N{REPLACEMENT CHARACTER}", "\t"]


def sentence(chance, words=WORDS + UNTRAINED):
    return "".join(chance.choices(words, k=chance.randint(1, 8)))


def _trained(splitter, alphabet):
    tokenizer, chance = Tokenizer(models.BPE()), Random(0)
    tokenizer.pre_tokenizer = splitter
    size = len(alphabet) + 80
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    corpus = [sentence(chance, WORDS).replace("\n", "") for _ in range(300)]
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def _byte_level(kind):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _trained(splitter, pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "qwen2":
        words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, splitter])
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _byte_fallback(kind):
    tokens, merges = _trained(pre_tokenizers.Metaspace(split=False), list("<>/s[]"))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer, prefixes = Tokenizer(model), kind != "gemma"
    if kind == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend(SPACE)] * prefixes + [normalizers.Replace(" ", SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixes)
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@functools.cache
def _source(kind):
    tokenizer = (_byte_level if kind in ("gpt2", "qwen2") else _byte_fallback)(kind)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer.to_str()


def tiny_tokenizer(kind):
    """Laid out as the tokenizer.json of gpt2, qwen2, llama, mistral or gemma is."""
    return Tokenizer.from_str(_source(kind))


def chat(text, content):
    return text.encode_chats([[{"role": "user", "content": content}]])[0]


def pieces(text, prompt, tokens):
    """What each token yields, and then what is left at the end."""
    detokenizer = text.detokenizer(prompt)
    return [*map(detokenizer.push, tokens), detokenizer.finish()]


def streamed(text, prompt, tokens):
    return "".join(pieces(text, prompt, tokens))
