"""Between text and tokens: the tokenizer and the chat template."""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from infini.core import memory
from infini.loaders import gguf_bpe, gguf_tokenizer, template
from infini.loaders.detokenizer import Detokenizer, Vocabulary
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_GGUF_TOKENIZER, _GGUF_TEMPLATE = "tokenizer.ggml", "tokenizer.chat_template"
# The library aborts when memory runs out. These are twice what it takes for each character.
_BYTES_TO_READ, _BYTES_TO_ENCODE = 24, 400
_SURROGATE = re.compile("[\ud800-\udfff]")


class Text:
    def __init__(self, model: ModelFiles | GgufFile) -> None:
        self._model = model
        if isinstance(model, GgufFile):
            self._tokenizer = gguf_bpe.read_tokenizer(model)
            return
        source = model.read_text(_TOKENIZER)
        memory.require(len(source) * _BYTES_TO_READ, "for the tokenizer")
        with self._blaming_tokenizer("cannot be read"):
            self._tokenizer = Tokenizer.from_str(source)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @functools.cached_property
    def has_chat_template(self) -> bool:
        return bool(self._template[1])

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokenizer's own. The model's configuration may name others."""
        if isinstance(self._model, GgufFile):
            return gguf_tokenizer.end_tokens(self._model)
        token = _special_tokens(self._model.read_json(_SETTINGS, required=False)).get("eos_token")
        id = self._tokenizer.token_to_id(token) if token else None
        return frozenset(() if id is None else (id,))

    def encode(self, prompt: str) -> list[int]:
        """The prompt as it is, with the special tokens that the tokenizer adds."""
        return self._encode(prompt, add_special_tokens=True)

    def encode_chats(self, conversations: Sequence[Sequence[Mapping[str, Any]]]) -> list[list[int]]:
        """Each conversation in the chat template, up to where the model's answer begins."""
        lines = [_serialize(index, messages) for index, messages in enumerate(conversations)]
        name, source, special_tokens = self._template
        if not source:
            raise self._model.error(name, "the model has no chat template; give it a raw prompt")
        variables = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            chats = template.render(_default_template(source), special_tokens | variables, lines)
        except template.TemplateError as error:
            place = "" if error.index is None else f" on conversation {error.index}"
            problem = f"the chat template failed ({error}){place}; a raw prompt skips it"
            raise self._model.error(name, problem) from None
        return [self._encode(chat, add_special_tokens=False) for chat in chats]

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """For the tokens that follow the prompt."""
        return self._vocabulary.detokenizer(prompt_ids)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    @functools.cached_property
    def _template(self) -> tuple[str, object, dict[str, str]]:
        return _chat_template(self._model)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        memory.require(len(text) * _BYTES_TO_ENCODE, "to encode the prompt")
        # Python keeps a byte of an argument that it cannot decode as a lone surrogate.
        text = _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
        with self._blaming_tokenizer("cannot encode the prompt"):
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @contextlib.contextmanager
    def _blaming_tokenizer(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library's Rust panics have no narrower type.
            name = _GGUF_TOKENIZER if isinstance(self._model, GgufFile) else _TOKENIZER
            raise self._model.error(name, f"{problem}: {error}") from None


def _serialize(index: int, messages: object) -> str:
    subject = f"conversation {index} needs to be"
    if not isinstance(messages, list | tuple):
        raise TypeError(f"{subject} a list of messages, got {type(messages).__name__}")
    if not messages:
        raise ValueError(f"{subject} a list of messages, got an empty one")
    for message in messages:
        if not isinstance(message, Mapping):
            raise TypeError(f"{subject} a list of dicts, got a {type(message).__name__} in it")
    try:
        return json.dumps([dict(message) for message in messages])
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{subject} made of what JSON can hold: {error}") from None


def _chat_template(model: ModelFiles | GgufFile) -> tuple[str, object, dict[str, str]]:
    """Where the template is, its source, and the special tokens that it may name."""
    if isinstance(model, GgufFile):
        source = model.metadata.get(_GGUF_TEMPLATE, "")
        if not isinstance(source, str):
            raise model.error(_GGUF_TEMPLATE, "needs text; a raw prompt skips it")
        return _GGUF_TEMPLATE, source, gguf_tokenizer.special_tokens(model)
    settings = model.read_json(_SETTINGS, required=False)
    name, source = _SETTINGS, settings.get("chat_template")
    if model.find(_TEMPLATE):  # It wins, as in transformers.
        name, source = _TEMPLATE, model.read_text(_TEMPLATE)
    elif not source and (doubt := model.doubt(_TEMPLATE)):
        problem = f"{doubt}; going on with no chat template"
        warnings.warn(str(model.error(_TEMPLATE, problem)), stacklevel=2)
    return name, source, _special_tokens(settings)


def _default_template(source: object) -> str:
    for entry in source if isinstance(source, list) else ():
        if isinstance(entry, dict) and entry.get("name") == "default":
            source = entry.get("template")
    if not isinstance(source, str):
        raise template.TemplateError("it needs to be text, or a list with one named 'default'")
    return source


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}
