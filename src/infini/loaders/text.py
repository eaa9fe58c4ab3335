"""Between text and tokens: the tokenizer and the chat template."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from infini.core import memory
from infini.loaders import gguf_bpe, gguf_tokenizer, template
from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_GGUF_TOKENIZER, _GGUF_TEMPLATE = "tokenizer.ggml", "tokenizer.chat_template"
# The library aborts when memory runs out. These are twice what it takes for each character.
_BYTES_TO_READ, _BYTES_TO_ENCODE = 24, 400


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

    def encode(self, prompt: str, as_chat: bool) -> list[int]:
        """A model that has no chat template gets the prompt as it is."""
        chat = self._render_chat(prompt) if as_chat else None
        memory.require(len(chat or prompt) * _BYTES_TO_ENCODE, "to encode the prompt")
        with self._blaming_tokenizer("cannot encode the prompt"):
            return list(self._tokenizer.encode(chat or prompt, add_special_tokens=not chat).ids)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Whole characters, as the tokens that follow `prompt` complete them."""
        stream = DecodeStream(skip_special_tokens=True)

        def step(token: int) -> str | None:
            with self._blaming_tokenizer(f"cannot decode token {token}"):
                return stream.step(self._tokenizer, token)

        for token in prompt[-8:]:  # Whether a token starts with a space can depend on these.
            step(token)
        return filter(None, map(step, tokens))

    @contextlib.contextmanager
    def _blaming_tokenizer(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library's Rust panics have no narrower type.
            name = _GGUF_TOKENIZER if isinstance(self._model, GgufFile) else _TOKENIZER
            raise self._model.error(name, f"{problem}: {error}") from None

    def _render_chat(self, prompt: str) -> str | None:
        name, source, special_tokens = _chat_template(self._model)
        if not source:
            return None
        variables = {
            "messages": [{"role": "user", "content": prompt}],
            "add_generation_prompt": True,
            "tools": None,
            **special_tokens,
        }
        try:
            return template.render(_default_template(source), variables)
        except template.TemplateError as error:
            problem = f"the chat template failed ({str(error).strip()}); --raw skips it"
            raise self._model.error(name, problem) from None


def _chat_template(model: ModelFiles | GgufFile) -> tuple[str, object, dict[str, str]]:
    """Where the template is, its source, and the special tokens that it may name."""
    if isinstance(model, GgufFile):
        source = model.metadata.get(_GGUF_TEMPLATE, "")
        if not isinstance(source, str):
            raise model.error(_GGUF_TEMPLATE, "needs text; --raw skips it")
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
